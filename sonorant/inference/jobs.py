"""Everything that decides a fit, and the running of such jobs alone or together."""

import dataclasses
import hashlib
import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import jax
import numpy as np
from tqdm.auto import tqdm

from sonorant.data.batch import Packing, padded
from sonorant.data.dataset import Dataset
from sonorant.inference.drivers.driver import AbstractDriver
from sonorant.inference.drivers.optimizers import AbstractAscent
from sonorant.inference.model import Features
from sonorant.inference.padding import Padding
from sonorant.inference.part import to_spec
from sonorant.inference.problem import (
    NonFiniteError,
    Outcome,
    PrecisionError,
    Problem,
    log_predictive,
)
from sonorant.inference.program.program import Program
from sonorant.inference.resources import Resources, bytes_per_frame, device_bytes
from sonorant.inference.result import Fit
from sonorant.inference.spikes import check_no_spike
from sonorant.inference.stream import SAMPLES_IN_MEMORY, Stream, in_parts
from sonorant.runtime.devices import to_host
from sonorant.runtime.limits import check_room
from sonorant.runtime.parallel import Capacity
from sonorant.runtime.resumable import branch

_MOST_VALUES_IN_FLOAT64 = 100_000
# Below this many frames, padding costs less than compiling for another shape.
_FRAMES_OF_FREE_PADDING = 4096


@dataclass(frozen=True, eq=False)
class Job:
    """`shape` and `traced` let jobs share a compiled program: the first is that of a padded batch,
    and the second is the program with some prior settings as arrays. If it `grows`, a fit that
    fills its truncation is made again under a higher one. `notices` are those about its data.
    """

    program: Program
    data: Dataset
    driver: AbstractDriver
    seed: int
    precision: str = "auto"
    labels: list[np.ndarray] | None = None
    frozen: Features = field(default_factory=dict)
    start: Features = field(default_factory=dict)
    shape: tuple[int, int] | None = None
    traced: Program | None = None
    grows: bool = False
    notices: tuple[str, ...] = ()

    @cached_property
    def packing(self) -> Packing:
        return self.program.pack(self.data)

    @cached_property
    def bytes_per_frame(self) -> int:
        return bytes_per_frame(self.program.structure)

    @property
    def bytes(self) -> int:
        return self.bytes_per_frame * int(np.prod(self.shape or self.packing.shape))

    @property
    def most_frames_whole(self) -> float:
        """A search on a sample has its own compiling, which only clearly larger data repays."""
        return 1.25 * (self.program.model.search_frames or np.inf)

    @cached_property
    def digest(self) -> str:
        """Of all that the result depends on, rounding aside."""
        settings = (
            to_spec(self.program.model),
            self.program.structure.digest,
            self.driver.name,
            dataclasses.asdict(self.driver),
        )
        names = self.seed, self.precision, self.data.digest, list(self.frozen), list(self.start)
        digest = hashlib.sha256(json.dumps([settings, names], default=repr).encode())
        for array in jax.tree.leaves((self.program.encoding, self.labels, self.frozen, self.start)):
            digest.update(np.ascontiguousarray(array))
        return digest.hexdigest()[:24]

    def subset(self, data: Dataset, labels: list[np.ndarray] | None) -> "Job":
        """The job on a part of its data. The encoding stays, so that scores are comparable."""
        self.program.check(data)
        return replace(self, data=data, labels=labels, shape=None)


def run(job: Job, resources: Resources, bar: tqdm, capacity: Capacity | None = None) -> Fit:
    """Run one job, whose restarts and chains take `capacity`, or else all that there is."""
    fit, wider = _run(job, job.digest, resources, bar, capacity), job
    while job.grows and fit.state_count.at_limit and (model := fit.model.widened(job.data)):
        wider = replace(wider, program=Program.of(model, fit.encoding, job.data), traced=None)
        fit = _run(wider, job.digest, resources, bar, capacity)
    return fit


def _run(job: Job, name: str, resources: Resources, bar: tqdm, capacity: Capacity | None) -> Fit:
    """`name` is the digest of the job as it was given."""
    sharding, most_frames = resources.sharding, max(1, int(resources.bytes // job.bytes_per_frame))
    large = job.bytes > resources.bytes or job.data.num_frames > job.most_frames_whole
    streamed = job.driver.streams and job.program.streams and large
    needed = _check_size(job, streamed, sharding.size) if job.bytes > resources.bytes else 0
    if sharding.spans_processes:
        digests = sharding.from_each(np.frombuffer(job.digest.encode(), np.uint8))
        if (digests != digests[0]).any():
            raise ValueError("the processes were given different data or settings")

    def digest() -> str:
        # A checkpoint holds padded and divided arrays, so their shapes are part of its identity.
        arrangement = job.digest, job.shape, sharding.size, streamed and most_frames
        return f"{name}-{hashlib.sha256(repr(arrangement).encode()).hexdigest()[:4]}"

    # Jobs that run together have shared their programs already, and each repays its compiling.
    alone = job.shape is None and not streamed and isinstance(job.driver, AbstractAscent)
    padding = Padding(job.traced or job.program)
    if alone and not sharding.mesh:
        padding = Padding.of(job.program, job.data.num_frames)
    fixed, first = padding.features(job.frozen), padding.features(job.start)
    template = Problem(padding.program, None, fixed, first, sharding)

    def attempt(dtype: str, rng: np.random.Generator) -> Outcome:
        problem: Problem | Stream
        if streamed:
            problem = Stream(template, job.data, job.labels, dtype, most_frames)
        else:
            batch = padding.batch(job.program.batch(job.data, job.packing, dtype, job.labels))
            problem = template.placing(padded(batch, job.shape or job.packing.shape))
        return padding.outcome(
            job.driver.run(problem, rng, bar), job.driver.name == "em", tuple(job.frozen)
        )

    each = max(needed, resources.bytes / SAMPLES_IN_MEMORY) if streamed else job.bytes
    capacity = capacity or resources.capacity(each)
    if streamed and capacity.fused:
        # Parts differ in shape, so they cannot be lanes. One is read while another is at work.
        capacity = Capacity(min(capacity.runs, 2))
    with jax.enable_x64(True), resources.in_use(capacity, digest):
        outcome, dtype = _in_some_precision(job, attempt)
    units = sum(job.program.encoding.log_jacobian(frames).sum() for frames in job.data)
    outcome = outcome._replace(
        objective=float(outcome.objective + units), trace=outcome.trace + units
    )
    if job.notices:
        outcome.diagnostics["data_notices"] = list(job.notices)
    record = dataclasses.asdict(job.driver) | {"seed": job.seed, "precision": dtype}
    frozen, method = jax.device_get(job.frozen), job.driver.name
    fit = Fit(job.program, method, record, job.data, frozen, outcome, job.labels, name)
    if not frozen:
        check_no_spike(fit)
    return fit


def _check_size(job: Job, streamed: bool, devices: int) -> float:
    """The bytes that cannot be divided further. It raises if there are not so many."""
    needed, advice = job.bytes / devices, "use em, vi, svi or gibbs, which work in parts"
    if not job.program.streams:
        advice = "fit it to fewer sequences"
    if streamed:
        longest = np.bincount(job.program.owners(job.data), job.data.lengths).max()
        unit, needed = (
            "group" if job.program.structure.grouped else "sequence",
            longest * job.bytes_per_frame,
        )
        advice = f"the longest {unit} has {longest:,.0f} frames, so cut it up"
    check_room(needed, "the fit", advice, device_bytes())
    return needed


def _in_some_precision(job: Job, attempt: Any) -> tuple[Outcome, str]:
    values = job.data.num_frames * job.data.num_features
    large = values > _MOST_VALUES_IN_FLOAT64 and job.program.structure.single_precision
    if job.precision != "auto":
        first, last = [], job.precision
    else:
        first, last = ["float32"] if large else [], "float64"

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
    features = Padding.of(job.program).cut(to_host(error.features))
    for name, values in features.items():
        broken = np.argwhere(np.isnan(values))
        if len(broken):
            return f", in the parameters {name!r} at index {broken[0, 0]}"
    for indices, packing in in_parts(job.program, job.data):
        labels = job.labels and [job.labels[index] for index in indices]
        batch = job.program.batch(job.data[indices], packing, float, labels)
        scores = packing.gather(log_predictive(job.program, features, batch))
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
        leaves, structure = jax.tree.flatten(job.program.model)
        sizes = tuple(None if isinstance(leaf, float) else repr(leaf) for leaf in leaves)
        families[structure, sizes, job.program.structure, job.driver, job.data.num_features].append(
            index
        )
    shared = list(jobs)
    for indices in families.values():
        family = [jobs[index] for index in indices]
        for index, shape, traced in zip(indices, _shapes(family), _traced(family), strict=True):
            padded_shape = shape if jobs[index].program.structure.divisible else None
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


def _traced(jobs: Sequence[Job]) -> Iterator[Program | None]:
    """Each model with arrays for the settings in which the models differ."""
    leaves = [jax.tree.leaves(job.program.model) for job in jobs]
    varies = [isinstance(one[0], float) and len(set(one)) > 1 for one in zip(*leaves, strict=True)]
    structure: Any = jax.tree.structure(jobs[0].program.model)
    models = [
        structure.unflatten(
            np.array(leaf) if flag else leaf for leaf, flag in zip(own, varies, strict=True)
        )
        for own in leaves
    ]
    usable = any(varies) and jobs[0].program.model.built_in
    for job, model in zip(jobs, models, strict=True):
        yield replace(job.program, model=model) if usable else None
