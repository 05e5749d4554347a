"""Exact inference on a discrete chain. `hmm_posterior` describes the arguments that all share."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int, PRNGKeyArray

from sonorant.kernels.hmm import arcs, log_space, scaled
from sonorant.kernels.hmm import paths as hmm_paths
from sonorant.kernels.hmm.log_space import Chains, map_rows
from sonorant.kernels.numerics import weighted, with_derivative_of
from sonorant.kernels.precision import in_precision_of
from sonorant.kernels.ragged import check_lengths, frame_mask
from sonorant.kernels.rescue import redo_unless, rescued_on_demand

# With fewer rows or states, log space for the whole batch costs less than picking rows out.
_LEAST_FOR_RESCUE_BY_ROWS, _TURNS_OF_A_RESCUE = 8, 64
_LEAST_FOR_ARCS = 6 * arcs.MOST_ARCS


class HMMPosterior(NamedTuple):
    """The result of `hmm_posterior`. For a single sequence there is no sequences axis.

    Attributes:
        log_likelihood: In nats, of shape (sequences,).
        marginals: Each state's probability given the whole sequence, of shape
            (sequences, frames, states), with zero on padding.
        transition_counts: The expected number of each move, summed over frames and sequences, of
            shape (states, states).
    """

    log_likelihood: Float[Array, " *sequences"]
    marginals: Float[Array, "*sequences frames states"]
    transition_counts: Float[Array, "states states"]


class HMMFiltered(NamedTuple):
    """The result of `hmm_filter`. For a single sequence there is no sequences axis.

    Attributes:
        log_likelihood: In nats, of shape (sequences,).
        filtered: Each state's probability given the frames so far, of shape
            (sequences, frames, states), with zero on padding.
        log_predictive: Each frame's log density given those before it, of shape
            (sequences, frames), with zero on padding.
    """

    log_likelihood: Float[Array, " *sequences"]
    filtered: Float[Array, "*sequences frames states"]
    log_predictive: Float[Array, "*sequences frames"]


@in_precision_of("log_emission")
def hmm_posterior(
    log_initial: ArrayLike,
    log_transition: ArrayLike,
    log_emission: ArrayLike,
    lengths: ArrayLike | None = None,
    *,
    starts: ArrayLike | None = None,
    parallel: bool = False,
) -> HMMPosterior:
    """Forward-backward on a discrete chain: the likelihood, and the posterior of the states.

    The weights need not be normalised, and may be minus infinity. A sequence that no path explains
    has the log-likelihood minus infinity and no posterior mass. Like every kernel, it works under
    `jit`, `vmap` and `grad`, in the dtype that it is given. Outside those, NumPy's float64 is
    computed in float64 and returned as NumPy arrays.

    Args:
        log_initial: The log weight of each first state, of shape (states,) or (sequences, states).
        log_transition: The log weight of each move from row to column, of shape (states, states).
            There may be a leading frames axis, or sequences and frames axes. Matrix t leads into
            frame t, so the first may be left out.
        log_emission: The log density of each frame under each state, of shape (frames, states) or
            (sequences, frames, states). A missing frame is a row of zeros.
        lengths: The frames in each sequence, of shape (sequences,). The rest is padding, and may
            hold anything.
        starts: True at each frame where a row begins another sequence, of shape (frames,) or
            (sequences, frames). It lets short sequences lie end to end, and a result for one
            sequence then covers its whole row.
        parallel: Whether to use the parallel-in-time form, whatever the `strategy`. It takes
            `states` times the arithmetic, so it is for long sequences on accelerators.

    Returns:
        The `log_likelihood` of each sequence, `marginals` in the shape of `log_emission`, and
        `transition_counts` of shape (states, states).

    Example:
        ```python
        import numpy as np

        from sonorant.kernels import hmm_posterior

        log_initial, log_transition = np.log([0.5, 0.5]), np.log([[0.9, 0.1], [0.1, 0.9]])
        log_emission = np.random.default_rng(0).normal(size=(2, 10, 2))
        result = hmm_posterior(log_initial, log_transition, log_emission, lengths=[10, 6])
        assert np.isclose(result.transition_counts.sum(), 9 + 5)
        ```
    """
    return _call(_posterior, log_initial, log_transition, log_emission, lengths, starts, parallel)


@in_precision_of("log_emission")
def hmm_log_likelihood(
    log_initial: ArrayLike,
    log_transition: ArrayLike,
    log_emission: ArrayLike,
    lengths: ArrayLike | None = None,
    *,
    starts: ArrayLike | None = None,
    parallel: bool = False,
    pooled: bool = False,
) -> Float[Array, " *sequences"]:
    """The log of the sum over all paths of a discrete chain. Its gradient is the posterior.

    The arguments are as for `hmm_posterior`.

    Args:
        log_initial: Shape (states,) or (sequences, states).
        log_transition: From row to column, of shape (states, states), with any leading axes that
            `hmm_posterior` takes.
        log_emission: Shape (frames, states) or (sequences, frames, states).
        lengths: The frames in each sequence, of shape (sequences,). The rest is padding.
        starts: True at each frame where a row begins another sequence.
        parallel: Whether to use the parallel-in-time form.
        pooled: Whether to return the total of the batch, in the widest float that is enabled. Its
            gradient is cheaper.

    Returns:
        Shape (sequences,), or a number for one sequence or if `pooled`.

    Example:
        ```py
        marginals = jax.grad(hmm_log_likelihood, 2)(log_initial, log_transition, log_emission)
        ```
    """
    kernel = _pooled_log_likelihood if pooled else _row_log_likelihood
    return _call(kernel, log_initial, log_transition, log_emission, lengths, starts, parallel)


@in_precision_of("log_emission")
def hmm_filter(
    log_initial: ArrayLike,
    log_transition: ArrayLike,
    log_emission: ArrayLike,
    lengths: ArrayLike | None = None,
    *,
    starts: ArrayLike | None = None,
    parallel: bool = False,
) -> HMMFiltered:
    """The forward pass of a discrete chain: each frame's state given only the frames up to it.

    The arguments are as for `hmm_posterior`.

    Args:
        log_initial: Shape (states,) or (sequences, states).
        log_transition: From row to column, of shape (states, states), with any leading axes that
            `hmm_posterior` takes.
        log_emission: Shape (frames, states) or (sequences, frames, states).
        lengths: The frames in each sequence, of shape (sequences,). The rest is padding.
        starts: True at each frame where a row begins another sequence.
        parallel: Whether to use the parallel-in-time form.

    Returns:
        The `log_likelihood` of each sequence, `filtered` probabilities in the shape of
        `log_emission`, and each frame's `log_predictive`.

    Example:
        ```python
        import numpy as np

        from sonorant.kernels import hmm_filter

        log_initial, log_transition = np.log([0.5, 0.5]), np.log([[0.9, 0.1], [0.1, 0.9]])
        log_emission = np.log([[0.9, 0.1], [0.9, 0.1], [0.01, 0.99]])
        result = hmm_filter(log_initial, log_transition, log_emission)
        assert np.allclose(result.filtered[0], [0.9, 0.1])
        ```
    """
    return _call(_filter, log_initial, log_transition, log_emission, lengths, starts, parallel)


@in_precision_of("log_emission")
def hmm_viterbi(
    log_initial: ArrayLike,
    log_transition: ArrayLike,
    log_emission: ArrayLike,
    lengths: ArrayLike | None = None,
    *,
    starts: ArrayLike | None = None,
    parallel: bool = False,
) -> Int[Array, "*sequences frames"]:
    """The most probable path of a discrete chain.

    The arguments are as for `hmm_posterior`.

    Args:
        log_initial: Shape (states,) or (sequences, states).
        log_transition: From row to column, of shape (states, states), with any leading axes that
            `hmm_posterior` takes.
        log_emission: Shape (frames, states) or (sequences, frames, states).
        lengths: The frames in each sequence, of shape (sequences,). The rest is padding.
        starts: True at each frame where a row begins another sequence.
        parallel: Whether to use the parallel-in-time form.

    Returns:
        States of shape (frames,) or (sequences, frames), with -1 on padding and throughout a
        sequence that no path explains.

    Example:
        ```python
        import numpy as np

        from sonorant.kernels import hmm_viterbi

        log_initial, log_transition = np.log([0.5, 0.5]), np.log([[0.9, 0.1], [0.1, 0.9]])
        log_emission = np.log([[0.9, 0.1], [0.9, 0.1], [0.01, 0.99]])
        assert hmm_viterbi(log_initial, log_transition, log_emission).tolist() == [0, 0, 1]
        ```
    """
    return _call(_viterbi, log_initial, log_transition, log_emission, lengths, starts, parallel)


@in_precision_of("log_emission")
def hmm_sample(
    key: PRNGKeyArray,
    log_initial: ArrayLike,
    log_transition: ArrayLike,
    log_emission: ArrayLike,
    lengths: ArrayLike | None = None,
    *,
    starts: ArrayLike | None = None,
    parallel: bool = False,
) -> Int[Array, "*sequences frames"]:
    """Draw a path of a discrete chain from its posterior.

    The arguments are as for `hmm_posterior`.

    Args:
        key: A JAX random key.
        log_initial: Shape (states,) or (sequences, states).
        log_transition: From row to column, of shape (states, states), with any leading axes that
            `hmm_posterior` takes.
        log_emission: Shape (frames, states) or (sequences, frames, states).
        lengths: The frames in each sequence, of shape (sequences,). The rest is padding.
        starts: True at each frame where a row begins another sequence.
        parallel: Whether to use the parallel-in-time form.

    Returns:
        States of shape (frames,) or (sequences, frames), with -1 on padding and throughout a
        sequence that no path explains.

    Example:
        ```py
        states = hmm_sample(jax.random.key(0), log_initial, log_transition, log_emission)
        ```
    """
    potentials = log_initial, log_transition, log_emission
    return _call(_sample, *potentials, lengths, starts, parallel, key)[1]


def evidence_and_sample(key: PRNGKeyArray, **potentials: Any) -> tuple[Float[Array, ""], Array]:
    """The pooled log-likelihood, and from the same pass `hmm_sample`."""
    return _call(_sample, **potentials, parallel=False, key=key)


def evidence_and_marginals(**potentials: Any) -> tuple[Float[Array, ""], Array]:
    """The pooled log-likelihood, and from the same pass the marginals, as constants."""
    return _call(_evidence, **potentials, parallel=False)


def _call(
    kernel: Callable,
    log_initial: ArrayLike,
    log_transition: ArrayLike,
    log_emission: ArrayLike,
    lengths: ArrayLike | None,
    starts: ArrayLike | None,
    parallel: bool,
    key: PRNGKeyArray | None = None,
) -> Any:
    initial, transition, emission = map(jnp.asarray, (log_initial, log_transition, log_emission))
    if emission.ndim not in (2, 3):
        raise ValueError(
            "log_emission must be (frames, states) or (sequences, frames, states), "
            f"not {emission.shape}"
        )
    *rows, frames, states = emission.shape
    if initial.shape not in ((states,), (*rows, states)):
        raise ValueError(f"log_initial is {initial.shape}, but log_emission is {emission.shape}")
    leading = [(), *[(*r, t) for r in ((), rows, (1,)) for t in (1, frames - 1, frames)]]
    if transition.shape[-2:] != (states, states) or transition.shape[:-2] not in leading:
        raise ValueError(
            f"log_transition is {transition.shape}, but log_emission is {emission.shape}"
        )
    lengths = check_lengths(emission.shape[:-1], lengths)
    arguments = kernel, parallel, initial, transition, emission, lengths, starts
    keys = () if key is None else (key,)
    return rescued_on_demand(_run, *arguments, *keys)


@partial(jax.jit, static_argnums=(0, 1))
def _run(
    kernel: Callable,
    parallel: bool,
    initial: Array,
    transition: Array,
    emission: Array,
    lengths: Array | None,
    starts: Array | None,
    *extra: Array,
) -> Any:
    """Bring the potentials to the shape of a `Chains`, and the result back to the caller's."""
    dtype = jnp.promote_types(jnp.result_type(initial, transition, emission, float), jnp.float32)
    *rows, frames, states = emission.shape
    mask = frame_mask(emission.shape[:-1], lengths, starts)
    valid, linked = (flags.reshape(-1, frames) for flags in mask)
    initial, steps, emission = (part.astype(dtype) for part in (initial, transition, emission))
    steps = jnp.expand_dims(steps, range(4 - steps.ndim))
    if steps.shape[1] not in (1, frames):
        steps = jnp.pad(steps, ((0, 0), (1, 0), (0, 0), (0, 0)))
    chains = Chains(
        initial.reshape(-1, states), steps, emission.reshape(-1, frames, states), valid, linked
    )
    parallel = parallel or chains.form == "parallel"
    return kernel(chains, parallel, lambda result: result if rows else result[0], *extra)


@partial(jax.jit, static_argnums=(1, 2), inline=True)
def _smooth(chains: Chains, parallel: bool, pooled: bool) -> tuple[Array, Array, Array]:
    """Log normalisers, marginals, and counts that are summed over rows only if `pooled`."""
    rows, _, states = chains.log_emission.shape
    by_rows = min(rows, states) >= _LEAST_FOR_RESCUE_BY_ROWS and chains.one_matrix

    def in_log_space(posterior: Callable, chains: Chains) -> tuple[Array, Array, Array]:
        normalizers, marginals, counts = map_rows(posterior, chains)
        marginals = jnp.where(chains.valid[..., None], marginals, 0)
        return normalizers, marginals, counts.sum(0, keepdims=True) if pooled else counts

    exact = partial(in_log_space, partial(log_space.posterior, parallel=parallel))

    def rescue(chains: Chains) -> tuple[Array, Array, Array]:
        if states < _LEAST_FOR_ARCS or not chains.one_matrix:
            return exact(chains)
        sparse = arcs.is_sparse(chains.log_transition[0, 0])
        return jax.lax.cond(sparse, partial(in_log_space, arcs.posterior), exact, chains)

    def with_exact_rows(
        chains: Chains, found: scaled.ScaledPosterior
    ) -> tuple[Array, Array, Array]:
        """Only the rows that are in doubt, a few at a time."""
        size, doubtful = -(-rows // _TURNS_OF_A_RESCUE), ~found.trusted
        order = jnp.pad(jnp.argsort(found.trusted), (0, size), constant_values=rows)

        def redo(turn: Array, result: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            chosen = jax.lax.dynamic_slice_in_dim(order, turn * size, size)
            own = jax.tree.map(lambda x: x[chosen] if len(x) == rows else x, chains)
            used = (chosen < rows)[:, None]
            own = own._replace(valid=own.valid & used, linked=own.linked & used)
            (*by_row, total), (*again, counts) = result, rescue(own)
            placed = [old.at[chosen].set(new) for old, new in zip(by_row, again, strict=True)]
            if not pooled:
                return placed[0], placed[1], total.at[chosen].set(counts)
            return (
                placed[0],
                placed[1],
                (total - scaled.posterior(own, True, part_of=chains).counts).clip(0) + counts,
            )

        first = found.normalizers, found.marginals, found.counts
        return jax.lax.fori_loop(0, -(-doubtful.sum() // size), redo, first)

    def fast(chains: Chains) -> tuple[Array, Array, Array]:
        found = scaled.posterior(chains, pooled)
        redo = partial(with_exact_rows, chains, found) if by_rows else partial(rescue, chains)
        return redo_unless(found.trusted.all(), found[:3], redo)

    return (exact if parallel else with_derivative_of(exact, fast))(chains)


def _total(per_frame: Array, chains: Chains, pooled: bool) -> Array:
    per_frame = jnp.where(chains.valid, per_frame, 0)
    return per_frame.sum(dtype=jnp.result_type(float)) if pooled else per_frame.sum(1)


@partial(jax.custom_jvp, nondiff_argnums=(1, 2))
def _log_normalizer(chains: Chains, parallel: bool, pooled: bool) -> tuple[Array, Array]:
    """The log-likelihood, and marginals that count as constants."""
    normalizers, marginals, _ = _smooth(chains, parallel, True)
    return _total(normalizers, chains, pooled), marginals


@_log_normalizer.defjvp
def _log_normalizer_jvp(parallel: bool, pooled: bool, primals: tuple, tangents: tuple) -> tuple:
    (chains,), (change,) = primals, tangents
    summed = pooled and len(chains.log_transition) == 1
    normalizers, marginals, counts = _smooth(chains, parallel, summed)
    value = _total(normalizers, chains, pooled)
    scores = change._replace(valid=chains.valid, linked=chains.linked).scores()
    emission = weighted(marginals, scores).sum((1, 2))
    steps = jnp.broadcast_to(change.log_transition, counts.shape)
    transition = weighted(counts, steps).sum((1, 2, 3))
    tangent = emission.sum() + transition.sum() if pooled else emission + transition
    return (value, marginals), (tangent.astype(value.dtype), jnp.zeros_like(marginals))


def _evidence(chains: Chains, parallel: bool, _: Callable) -> tuple[Array, Array]:
    return _log_normalizer(chains, parallel, True)


def _pooled_log_likelihood(chains: Chains, parallel: bool, _: Callable) -> Array:
    return _log_normalizer(chains, parallel, True)[0]


def _row_log_likelihood(chains: Chains, parallel: bool, unbatch: Callable) -> Array:
    return unbatch(_log_normalizer(chains, parallel, False)[0])


def _posterior(chains: Chains, parallel: bool, unbatch: Callable) -> HMMPosterior:
    normalizers, marginals, counts = _smooth(chains, parallel, pooled=True)
    return HMMPosterior(
        unbatch(_total(normalizers, chains, False)), unbatch(marginals), counts.sum((0, 1))
    )


def _filter(chains: Chains, parallel: bool, unbatch: Callable) -> HMMFiltered:
    def exact(chains: Chains) -> tuple[Array, Array]:
        messages, normalizers = map_rows(partial(log_space.forward, parallel=parallel), chains)
        return normalizers, jnp.where(chains.valid[..., None], jnp.exp(messages), 0)

    def fast(chains: Chains) -> tuple[Array, Array]:
        filtered, normalizers, trusted = scaled.forward(chains)
        return redo_unless(trusted, (normalizers, filtered), lambda: exact(chains))

    forward = exact if parallel else with_derivative_of(exact, fast)
    normalizers, filtered = forward(chains)
    normalizers = jnp.where(chains.valid, normalizers, 0)
    return HMMFiltered(*map(unbatch, (normalizers.sum(1), filtered, normalizers)))


def _masked(chains: Chains, paths: Array, normalizers: Array) -> Array:
    return jnp.where(chains.valid & (normalizers > -jnp.inf).all(1, keepdims=True), paths, -1)


def _viterbi(chains: Chains, parallel: bool, unbatch: Callable) -> Array:
    chains = jax.lax.stop_gradient(chains)
    if not parallel and chains.one_matrix:
        return unbatch(_masked(chains, *hmm_paths.viterbi(chains)))
    best, gains = map_rows(partial(log_space.forward, parallel=parallel, reduce=jnp.max), chains)
    paths = map_rows(partial(log_space.backtrack, parallel=parallel), chains, best)
    return unbatch(_masked(chains, paths, gains))


def _sample(
    chains: Chains, parallel: bool, unbatch: Callable, key: PRNGKeyArray
) -> tuple[Array, Array]:
    chains = jax.lax.stop_gradient(chains)

    def exact() -> tuple[Array, Array]:
        filtered, normalizers = map_rows(partial(log_space.forward, parallel=parallel), chains)
        noise = jax.random.gumbel(key, filtered.shape, filtered.dtype)
        backtrack = partial(log_space.backtrack, parallel=parallel)
        return map_rows(backtrack, chains, filtered + noise), normalizers

    if not parallel and chains.one_matrix:
        paths, normalizers, trusted = scaled.sample(chains, key)
        paths, normalizers = redo_unless(trusted, (paths, normalizers), exact)
    else:
        paths, normalizers = exact()
    return _total(normalizers, chains, True), unbatch(_masked(chains, paths, normalizers))
