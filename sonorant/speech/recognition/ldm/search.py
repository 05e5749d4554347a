"""The score of every possible segment under every model, and the best route through them."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from sonorant.kernels import LinearGaussian, semi_markov_viterbi
from sonorant.kernels.kalman import windows as kalman_windows
from sonorant.runtime.threads import in_threads
from sonorant.speech.recognition.acoustics import Frames
from sonorant.speech.recognition.ldm.segments import Segments, region_starts
from sonorant.speech.recognition.networks import Network, padded
from sonorant.speech.recognition.routes import Route

type Table = Float[np.ndarray, "frames durations models"]

_CHUNK_FRAMES = 256
_GROUP_UTTERANCES = 8
# Silence repeats freely. A phone does so only when it outlasts the longest duration.
_LOG_REPEAT = -50.0


class SegmentAcoustics(NamedTuple):
    """Each model has `regions` consecutive `systems`, in standard units. Model 0 is silence."""

    systems: LinearGaussian
    regions: Int[np.ndarray, " models"]
    log_durations: Float[np.ndarray, "models durations"]


class SegmentSearch:
    """If `passes`, the state carries on from one region of a model to the next."""

    def __init__(self, acoustics: SegmentAcoustics, passes: bool, duration_weight: float) -> None:
        counts, self.longest = acoustics.regions, acoustics.log_durations.shape[1]
        self.durations = (duration_weight * acoustics.log_durations.T).astype(np.float32)
        offsets, firsts = np.arange(self.longest), np.cumsum(counts) - counts
        lengths = offsets[:, None, None] + 1
        if passes:
            inside = np.minimum(offsets, lengths - 1) * counts[:, None] // lengths
            schedules = (firsts[:, None] + inside).reshape(-1, self.longest)
            self._score = partial(_passing, models=len(counts))
        else:
            schedules = np.arange(counts.sum())[:, None].repeat(self.longest, 1)
            region = np.arange(counts.max() + 1)
            edges = region_starts(region, counts[:, None], lengths)
            systems = firsts[:, None] + np.minimum(region[:-1], counts[:, None] - 1)
            sizes, after = np.diff(edges), lengths - edges[..., 1:]
            self._score = partial(_resetting, systems=systems, sizes=sizes, after=after)
        self._filters = _prepare(acoustics.systems, schedules)

    def tables(self, frames: Sequence[Frames]) -> list[Table]:
        """Each utterance's `log_segment`. Chunks of one size are cut from them all end to end."""
        joined = np.concatenate(frames)
        extended = np.pad(joined, ((self.longest, -len(joined) % _CHUNK_FRAMES), (0, 0)))
        chunks = [
            self._score(*self._filters, extended[start : start + self.longest + _CHUNK_FRAMES])
            for start in range(0, len(joined), _CHUNK_FRAMES)
        ]
        table = np.concatenate(chunks)
        table += self.durations
        return np.split(table, np.cumsum([len(values) for values in frames]))[:-1]

    def routes(
        self, networks: Sequence[Network], frames: Sequence[Frames]
    ) -> Iterator[tuple[Route, Segments]]:
        def decode(start: int) -> list[tuple[Route, Segments]]:
            group = slice(start, start + size)
            return list(map(_best_route, networks[group], self.tables(frames[group])))

        size = int(np.clip(_GROUP_UTTERANCES * 1000 // max(map(len, frames)), 1, _GROUP_UTTERANCES))
        for group in in_threads(decode, range(0, len(frames), size)):
            yield from group


def _best_route(network: Network, table: Table) -> tuple[Route, Segments]:
    stay = np.where(network.states == 0, 0, _LOG_REPEAT).astype(np.float32)
    graph, models = jax.tree.map(padded, (network.graph._replace(log_stay=stay), network.states))
    # Compiling costs more than padding, so all sentences share one size.
    filled = np.pad(table, ((0, -len(table) % (512 if len(table) > 128 else 128)), (0, 0), (0, 0)))
    path = jax.device_get(semi_markov_viterbi(graph, filled, len(table), models))
    route = Route.through(network, path.log_score, path.nodes, path.entered)
    edges = np.r_[np.flatnonzero(path.onsets), len(route.nodes)]
    starts, ends = edges[:-1], edges[1:]
    return route, np.column_stack([route.states[starts], starts, ends])


_prepare = jax.jit(kalman_windows.prepare)


@jax.jit
def _resetting(
    regimes: kalman_windows.Regimes,
    gains: kalman_windows.Gains,
    frames: Array,
    systems: Int[Array, "models regions"],
    sizes: Int[Array, "durations models regions"],
    after: Int[Array, "durations models regions"],
) -> Array:
    """A segment's score is the sum of its regions', each of which ends `after` frames earlier."""
    longest, evidence = len(sizes), kalman_windows.evidence(regimes, frames)
    windows = kalman_windows.window_log_likelihoods(regimes, gains, evidence, longest)

    def region(system: Array, size: Array, after: Array) -> Array:
        corner = jnp.maximum(size - 1, 0), system, longest - after
        return jnp.where(
            size > 0, jax.lax.dynamic_slice(windows, corner, (1, 1, _CHUNK_FRAMES))[0, 0], 0
        )

    scores = jnp.vectorize(region, signature="(),(),()->(t)")(systems[None], sizes, after)
    return scores.sum(2).transpose(2, 0, 1)


@partial(jax.jit, static_argnames="models")
def _passing(
    regimes: kalman_windows.Regimes, gains: kalman_windows.Gains, frames: Array, models: int
) -> Array:
    """The regions' boundaries move with the segment's length, so each length has its own run."""
    evidence = kalman_windows.evidence(regimes, frames)
    gains = jax.tree.map(lambda part: part.reshape(-1, models, *part.shape[1:]), gains)

    def of_length(item: tuple[kalman_windows.Gains, Array]) -> Array:
        own, last = item
        return kalman_windows.window_log_likelihoods(regimes, own, evidence, last + 1)[last]

    scores = jax.lax.map(of_length, (gains, jnp.arange(len(gains.schedules))))
    return scores[..., -_CHUNK_FRAMES:].transpose(2, 0, 1)
