"""Everything that decides a fit, and the running of such jobs alone or together."""

import dataclasses
import hashlib
import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
import numpy as np
from tqdm.auto import tqdm

from sonorant.data.batch import Packing, padded
from sonorant.data.dataset import Dataset
from sonorant.data.encoding import Encoding
from sonorant.distributions.gradient_sites import GRADIENT_BLOCK
from sonorant.inference.drivers.driver import AbstractDriver
from sonorant.inference.model import AbstractModel, Features
from sonorant.inference.part import to_spec
from sonorant.inference.problem import (
    NonFiniteError,
    Outcome,
    PrecisionError,
    Problem,
    log_predictive,
)
from sonorant.inference.resources import Resources, bytes_per_frame, device_bytes
from sonorant.inference.result import Fit
from sonorant.inference.spikes import check_no_spike
from sonorant.inference.stream import SAMPLES_IN_MEMORY, Stream, in_parts
from sonorant.runtime.checkpoint import Checkpoint
from sonorant.runtime.devices import to_host
from sonorant.runtime.limits import check_room
from sonorant.runtime.parallel import CAPACITY, Capacity
from sonorant.runtime.resumable import SCOPE, branch, setting

_MOST_VALUES_IN_FLOAT64 = 100_000
# Below this many frames, padding costs less than compiling for another shape.
_FRAMES_OF_FREE_PADDING = 4096


@dataclass(frozen=True, eq=False)
class Job:
    """`shape` and `traced` let jobs share a compiled program: the first is that of a padded batch,
    and the second is the model with some prior settings as arrays.
    """

    model: AbstractModel
    encoding: Encoding
    data: Dataset
    driver: AbstractDriver
    seed: int
    precision: str = "auto"
    labels: list[np.ndarray] | None = None
    frozen: Features = field(default_factory=dict)
    start: Features = field(default_factory=dict)
    shape: tuple[int, int] | None = None
    traced: AbstractModel | None = None

    @cached_property
    def packing(self) -> Packing:
        return self.model.pack(self.data)

    @cached_property
    def bytes_per_frame(self) -> int:
        return bytes_per_frame(self.model, self.encoding)

    @property
    def bytes(self) -> int:
        return self.bytes_per_frame * int(np.prod(self.shape or self.packing.shape))

    @cached_property
    def digest(self) -> str:
        """Of all that the result depends on, rounding aside."""
        settings = to_spec(self.model), self.driver.name, dataclasses.asdict(self.driver)
        names = self.seed, self.precision, self.data.digest, list(self.frozen), list(self.start)
        digest = hashlib.sha256(json.dumps([settings, names], default=repr).encode())
        for array in jax.tree.leaves((self.encoding, self.labels, self.frozen, self.start)):
            digest.update(np.ascontiguousarray(array))
        return digest.hexdigest()[:24]

    def subset(self, data: Dataset, labels: list[np.ndarray] | None) -> "Job":
        """The job on a part of its data. The encoding stays, so that scores are comparable."""
        self.model.check(data, self.encoding)
        return replace(self, data=data, labels=labels, shape=None)


def run(job: Job, resources: Resources, bar: tqdm, capacity: Capacity | None = None) -> Fit:
    """Run one job, whose restarts and chains take `capacity`, or else all that there is."""
    sharding, most_frames = resources.sharding, max(1, int(resources.bytes // job.bytes_per_frame))
    streamed = job.driver.streams and job.model.streams and job.bytes > resources.bytes
    needed = _check_size(job, streamed, sharding.size) if job.bytes > resources.bytes else 0
    if sharding.spans_processes:
        digests = sharding.from_each(np.frombuffer(job.digest.encode(), np.uint8))
        if (digests != digests[0]).any():
            raise ValueError("the processes were given different data or settings")
    recording: Any = nullcontext()
    if resources.checkpoint is not None:
        # A checkpoint holds padded and divided arrays, so their shapes are part of its identity.
        arrangement = repr((job.shape, sharding.size, streamed and most_frames)).encode()
        recording = Checkpoint(
            Path(resources.checkpoint),
            resources.checkpoint_seconds,
            lambda: f"{job.digest}-{hashlib.sha256(arrangement).hexdigest()[:4]}",
            sharding,
        ).recording()
    outline = Problem(job.traced or job.model, job.encoding, None, job.frozen, job.start, sharding)  # type: ignore[arg-type]

    def attempt(dtype: str, rng: np.random.Generator) -> Outcome:
        problem: Problem | Stream
        if streamed:
            problem = Stream(outline, job.data, job.labels, dtype, most_frames)
        else:
            batch = job.model.batch(job.data, job.encoding, job.packing, dtype, job.labels)
            problem = outline.placing(padded(batch, job.shape or job.packing.shape))
        return job.driver.run(problem, rng, bar)

    each = max(needed, resources.bytes / SAMPLES_IN_MEMORY) if streamed else job.bytes
    capacity = capacity or resources.capacity(each)
    if streamed and capacity.fused:
        # Parts differ in shape, so they cannot be lanes. One is read while another is at work.
        capacity = Capacity(min(capacity.runs, 2))
    with jax.enable_x64(True), setting(CAPACITY, capacity), setting(SCOPE, None), recording:
        outcome, dtype = _in_some_precision(job, attempt)
    units = sum(job.encoding.log_jacobian(frames).sum() for frames in job.data)
    outcome = outcome._replace(
        objective=float(outcome.objective + units), trace=outcome.trace + units
    )
    record = dataclasses.asdict(job.driver) | {"seed": job.seed, "precision": dtype}
    frozen, name = jax.device_get(job.frozen), job.driver.name
    fit = Fit(
        job.model, name, record, job.encoding, job.data, frozen, outcome, job.labels, job.digest
    )
    if job.model.may_spike and not frozen:
        check_no_spike(fit)
    return fit


def _check_size(job: Job, streamed: bool, devices: int) -> float:
    """The bytes that cannot be divided further. It raises if there are not so many."""
    needed, advice = job.bytes / devices, "use em, vi, svi or gibbs, which work in parts"
    if not job.model.streams:
        advice = "fit it to fewer sequences"
    if streamed:
        longest = np.bincount(job.model.owners(job.data), job.data.lengths).max()
        unit, needed = "group" if job.model.grouped else "sequence", longest * job.bytes_per_frame
        advice = f"the longest {unit} has {longest:,.0f} frames, so cut it up"
    check_room(needed, "the fit", advice, device_bytes())
    return needed


def _in_some_precision(job: Job, attempt: Any) -> tuple[Outcome, str]:
    values = job.data.num_frames * job.data.num_features
    large = values > _MOST_VALUES_IN_FLOAT64 and job.model.single_precision
    *first, last = {"auto": ["float32"] * large + ["float64"]}.get(job.precision, [job.precision])

    def outcome(dtype: str) -> tuple[Outcome, str]:
        return branch(lambda rng: attempt(dtype, rng), np.random.default_rng(job.seed))(), dtype

    for dtype in first:
        try:
            return outcome(dtype)
        except (PrecisionError, NonFiniteError):
            continue
    try:
        return outcome(last)
    except PrecisionError as error:
        raise PrecisionError(f"{error}; use precision='auto' or 'float64'") from None
    except NonFiniteError as error:
        raise NonFiniteError(f"{job.driver.name} stopped: {error}{_locate(error, job)}") from None


def _locate(error: NonFiniteError, job: Job) -> str:
    """The first parameter or frame at fault."""
    if error.features is None:
        return ""
    features = to_host(error.features)
    for name, values in features.items():
        broken = np.argwhere(np.isnan(values))
        if len(broken):
            return f", in the parameters {name!r} at index {broken[0, 0]}"
    if features.get(GRADIENT_BLOCK, np.zeros(0)).ndim > 1:
        features[GRADIENT_BLOCK] = features[GRADIENT_BLOCK][0]
    for indices, packing in in_parts(job.model, job.encoding, job.data):
        labels = job.labels and [job.labels[index] for index in indices]
        batch = job.model.batch(job.data[indices], job.encoding, packing, float, labels)
        scores = packing.gather(log_predictive(job.model, features, batch))
        for index, frames in zip(indices, scores, strict=True):
            if not np.isfinite(frames).all():
                return (
                    f": no allowed state explains frame {np.isfinite(frames).argmin()} of "
                    f"{job.data.names[index]}; check the labels, topology and frozen parameters"
                )
    return ""


def sharing_programs(jobs: Sequence[Job]) -> list[Job]:
    """The jobs, padded and with their prior settings traced wherever that saves compiling."""
    families: dict[Any, list[int]] = defaultdict(list)
    for index, job in enumerate(jobs):
        leaves, structure = jax.tree.flatten(job.model)
        sizes = tuple(None if isinstance(leaf, float) else repr(leaf) for leaf in leaves)
        families[structure, sizes, job.driver, job.data.num_features].append(index)
    shared = list(jobs)
    for indices in families.values():
        family = [jobs[index] for index in indices]
        for index, shape, traced in zip(indices, _shapes(family), _traced(family), strict=True):
            padded_shape = shape if jobs[index].model.divisible else None
            shared[index] = replace(jobs[index], shape=padded_shape, traced=traced)
    return shared


def _shapes(jobs: Sequence[Job]) -> list[tuple[int, int]]:
    """A few shapes that hold all the batches, none in much more than twice its own room."""
    own = [job.packing.shape for job in jobs]
    hulls: list[tuple[tuple[int, int], list[tuple[int, int]]]] = []
    for shape in sorted(set(own), key=lambda shape: (-shape[0] * shape[1], shape)):
        for place, (hull, members) in enumerate(hulls):
            grown = max(hull[0], shape[0]), max(hull[1], shape[1])
            if grown[0] * grown[1] <= 2 * shape[0] * shape[1] + _FRAMES_OF_FREE_PADDING:
                hulls[place] = grown, [*members, shape]
                break
        else:
            hulls.append((shape, [shape]))
    chosen = {shape: hull for hull, members in hulls for shape in members}
    return [chosen[shape] for shape in own]


def _traced(jobs: Sequence[Job]) -> Iterator[AbstractModel | None]:
    """Each model with arrays for the settings in which the models differ."""
    leaves = [jax.tree.leaves(job.model) for job in jobs]
    varies = [isinstance(one[0], float) and len(set(one)) > 1 for one in zip(*leaves, strict=True)]
    structure: Any = jax.tree.structure(jobs[0].model)
    models = [
        structure.unflatten(
            np.array(leaf) if flag else leaf for leaf, flag in zip(own, varies, strict=True)
        )
        for own in leaves
    ]
    usable = any(varies) and _can_be_traced(models[0], jobs[0].encoding)
    return (model if usable else None for model in models)


def _can_be_traced(model: AbstractModel, encoding: Encoding) -> bool:
    """A user's model may branch on its settings, or hand them to NumPy."""
    outline = Problem(model, encoding, None, {}, {})  # type: ignore[arg-type]
    try:
        with jax.enable_x64(True):
            eqx.filter_eval_shape(lambda p: p.model.process(p.prior_mean()), outline)
    except TypeError:
        return False
    return True
