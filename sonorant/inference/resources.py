"""What a fit may use: memory, devices, and a place for checkpoints."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Self

import jax

from sonorant.inference.part import check_count, check_positive
from sonorant.inference.program.structure import Structure
from sonorant.kernels import forms
from sonorant.runtime.checkpoint import Checkpoint
from sonorant.runtime.devices import Devices, Sharding
from sonorant.runtime.limits import GIGABYTE
from sonorant.runtime.parallel import CAPACITY, Capacity
from sonorant.runtime.resumable import SCOPE, setting
from sonorant.runtime.threads import cores

# A constant, so that a result does not depend on the machine's memory.
_GIGABYTES_ON_CPU = 2
_COPIES_OF_EACH_VALUE = 8
_MOST_LANES = 256


@dataclass(frozen=True)
class Resources:
    """What a fit may use: memory, devices, and a place for checkpoints.

    They say how to work, and not what to find. Pass them to `sonorant.fit` or `sonorant.fit_many`
    as keywords.

    Attributes:
        memory: Gigabytes for a pass over the data, past which it is visited in parts. The default
            is 2 on a CPU, and half of an accelerator's.
        devices: The devices among which to share the sequences: "all", a number, or a list of JAX's
            devices.
        lanes: The most restarts, chains and fits to run as one `vmap`; 1 runs them in turn. By
            default an accelerator takes as many as fit, and a CPU gives each a core.
        checkpoint: A folder in which to record progress, and from which the same call resumes.
        checkpoint_seconds: The least time between two records.

    Example:
        ```py
        fit = sonorant.fit(model, "corpus/", memory=8, devices="all", checkpoint="progress/")
        ```
    """

    memory: float | None = None
    devices: Devices = None
    lanes: int | None = None
    checkpoint: str | Path | None = None
    checkpoint_seconds: float = 10.0

    def __post_init__(self) -> None:
        check_positive("memory", 1 if self.memory is None else self.memory)
        check_count("lanes", 1 if self.lanes is None else self.lanes, most=_MOST_LANES)
        check_positive("checkpoint_seconds", self.checkpoint_seconds, or_zero=True)
        if self.checkpoint is not None and Path(self.checkpoint).is_file():
            raise NotADirectoryError(f"{self.checkpoint}: is a file, but checkpoints need a folder")

    @classmethod
    def taken_from(cls, settings: dict[str, Any]) -> Self:
        """The resources named among a fit's `settings`, from which they are removed."""
        return cls(**{f.name: settings.pop(f.name) for f in fields(cls) if f.name in settings})

    @property
    def sharding(self) -> Sharding:
        return Sharding.over(self.devices)

    @property
    def bytes(self) -> float:
        """The memory for the arrays of a pass over the data, in bytes."""
        if self.memory is not None:
            return self.memory * GIGABYTE
        limit = device_bytes()
        return limit / 2 * self.sharding.size if limit else _GIGABYTES_ON_CPU * GIGABYTE

    def capacity(self, bytes_per_run: float) -> Capacity:
        """How many runs may work at once: as one `vmap` on an accelerator, or a core each."""
        if self.sharding.mesh:
            # Devices must meet their collective operations in one order.
            return Capacity()
        fused = jax.default_backend() != "cpu" if self.lanes is None else self.lanes > 1
        most = self.lanes or (_MOST_LANES if fused else cores())
        return Capacity(max(1, min(most, int(self.bytes // bytes_per_run))), fused)

    @contextmanager
    def in_use(self, capacity: Capacity, digest: Callable[[], str]) -> Iterator[None]:
        """A context with this `capacity`, in which any checkpoint is filed under `digest()`."""
        with setting(CAPACITY, capacity), setting(SCOPE, None):
            if self.checkpoint is None:
                yield
                return
            folder, seconds = Path(self.checkpoint), self.checkpoint_seconds
            with Checkpoint(folder, seconds, digest, self.sharding).recording():
                yield


def bytes_per_frame(structure: Structure) -> int:
    size = 4 if structure.single_precision else 8
    if not forms.on_accelerator():
        return _COPIES_OF_EACH_VALUE * size * structure.values_per_frame
    # There XLA fuses far more, and benchmarks/gpu_launches.py checks what is left.
    return size * 9 * (structure.values_per_frame + (structure.num_states or 0)) // 4


def device_bytes() -> int | None:
    """An accelerator's memory, or None on a CPU."""
    return (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")
