"""One batch over several devices or machines, by rows."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

type Devices = int | str | Sequence[Any] | None

_AXIS = "rows"


@dataclass(frozen=True)
class Sharding:
    """The devices among which rows are shared; with no `mesh`, JAX's default device has all."""

    mesh: Mesh | None = None

    @staticmethod
    def over(devices: Devices) -> "Sharding":
        if devices is None:
            return Sharding()
        available = jax.devices()
        if devices == "all":
            devices = available
        elif isinstance(devices, int) and 0 < devices <= len(available):
            devices = available[:devices]
        if isinstance(devices, int | str) or not len(devices):
            raise ValueError(
                f"devices must be 'all', a list of devices or a number up to {len(available)}, "
                f"not {devices!r}"
            )
        return Sharding(Mesh(np.array(devices), (_AXIS,)))

    @property
    def size(self) -> int:
        return self.mesh.size if self.mesh else 1

    @property
    def spans_processes(self) -> bool:
        return self.mesh is not None and self.mesh.is_multi_process

    @property
    def leads(self) -> bool:
        """Whether this is the process that writes files."""
        return not self.spans_processes or jax.process_index() == 0

    def agreed(self, decision: bool) -> bool:
        """Whether every process decided so. They must all take the same steps."""
        return bool(self.from_each(np.array(decision)).all())

    def from_each(self, values: np.ndarray) -> np.ndarray:
        """Every process's values, stacked."""
        if not self.spans_processes:
            return values[None]
        from jax.experimental.multihost_utils import process_allgather

        return process_allgather(values)

    def rows_for(self, rows: int) -> int:
        """So many rows, with as few more as give the devices equal shares."""
        return rows + -rows % self.size

    def place[T](self, by_row: T) -> T:
        """Arrays on the devices, each of which takes an equal share of their rows."""
        if self.mesh is None:
            return jax.device_put(by_row)
        rows = NamedSharding(self.mesh, PartitionSpec(_AXIS))
        return jax.tree.map(
            lambda array: jax.make_array_from_callback(array.shape, rows, array.__getitem__), by_row
        )

    def announced(self) -> AbstractContextManager:
        """A context for tracing in which kernels can see the mesh."""
        mesh = self.mesh
        return jax.sharding.use_abstract_mesh(mesh.abstract_mesh) if mesh else nullcontext()

    def summed(self, function: Callable[[Any, Any], tuple[Any, Any]]) -> Callable:
        """`function(shared, by_row) -> (total, by_row)` on each device's rows; totals are added."""
        if self.mesh is None:
            return function

        def local(shared: Any, by_row: Any) -> tuple[Any, Any]:
            total, by_row = function(shared, by_row)
            return jax.lax.psum(total, _AXIS), by_row

        specs = PartitionSpec(), PartitionSpec(_AXIS)
        # With check_vma, a gradient in `shared` would be summed already, and so counted twice.
        return jax.shard_map(
            local, mesh=self.mesh, in_specs=specs, out_specs=specs, check_vma=False
        )


def start_devices(
    devices: str | None,
    coordinator: str | None,
    processes: int | None,
    process_id: int | None,
    listen: str | None = None,
) -> Devices:
    """Prepare JAX as the command line asks, before any other use of it.

    A CPU is divided into the number of devices given. Several processes use all their devices.
    """
    count = int(devices) if devices and devices.isdecimal() else None
    if devices not in (None, "all") and not 0 < (count or 0) <= 1024:
        raise ValueError(f"--devices must be 'all' or a number from 1 to 1024, not {devices!r}")
    if count:
        jax.config.update("jax_num_cpu_devices", count)
    if (coordinator, processes, process_id) == (None, None, None):
        return count or devices
    if coordinator is None or process_id is None or not 0 <= process_id < (processes or 0):
        raise ValueError("give --coordinator, --processes and a lower --process-id together")
    # By default the coordinator would listen on every interface, and under SLURM see one GPU.
    jax.distributed.initialize(
        coordinator,
        processes,
        process_id,
        cluster_detection_method="deactivate",
        coordinator_bind_address=listen or coordinator,
    )
    return "all"


def to_host(tree: Any) -> Any:
    """`jax.device_get`, which also gathers arrays that span processes."""

    def gathered(leaf: Any) -> Any:
        if not isinstance(leaf, jax.Array) or leaf.is_fully_addressable or leaf.is_fully_replicated:
            return leaf
        from jax.experimental.multihost_utils import process_allgather

        return process_allgather(leaf, tiled=True)

    return jax.device_get(jax.tree.map(gathered, tree))


def is_key(value: Any) -> bool:
    return isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)
