"""Exact inference in a `LinearGaussian` system."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float, PRNGKeyArray

from sonorant.kernels.forms import kalman_in_parallel
from sonorant.kernels.kalman import covariance, information, square_root
from sonorant.kernels.kalman.information import Pattern
from sonorant.kernels.kalman.linear_gaussian import (
    KalmanFiltered,
    KalmanSmoothed,
    LinearGaussian,
    Observed,
    arrange,
    check_system,
    map_rows,
)
from sonorant.kernels.numerics import with_derivative_of
from sonorant.kernels.precision import in_precision_of
from sonorant.kernels.ragged import check_lengths, frame_mask
from sonorant.kernels.rescue import redo_unless, rescued_on_demand


class Known(NamedTuple):
    """What is known of a `Pattern` before tracing; `complete` if nothing is missing or padding."""

    shared: bool | None = None
    whole: bool | None = None
    complete: bool = False


@in_precision_of("observations")
def kalman_smoother(
    system: LinearGaussian,
    observations: ArrayLike,
    lengths: ArrayLike | None = None,
    *,
    parallel: bool = False,
) -> KalmanSmoothed:
    """The Kalman smoother: the likelihood, and the states' moments given all the frames.

    No jitter is added. A fast solver runs first, and a square-root one takes over if a noise is
    singular or the problem is too ill-conditioned for the dtype.

    Args:
        system: The parameters.
        observations: Shape (frames, observed) or (sequences, frames, observed). NaN is missing.
        lengths: The frames in each sequence, of shape (sequences,). The rest is padding.
        parallel: Whether to use cyclic reduction, which is for long sequences on accelerators.

    Returns:
        The `log_likelihood` of each sequence, and each frame's `means`, `covariances` and
        `cross_covariances`.

    Example:
        ```python
        import numpy as np

        from sonorant.kernels import LinearGaussian, kalman_smoother

        one = np.eye(1)
        random_walk = LinearGaussian(np.zeros(1), 100 * one, one, one, one, 0.01 * one)
        result = kalman_smoother(random_walk, np.array([[1.0], [np.nan], [3.0]]))
        assert np.allclose(result.means[1], 2, atol=0.01)
        ```
    """
    return _call(_smoother, system, observations, lengths, parallel)


@in_precision_of("observations")
def kalman_log_likelihood(
    system: LinearGaussian,
    observations: ArrayLike,
    lengths: ArrayLike | None = None,
    *,
    parallel: bool = False,
) -> Float[Array, " *sequences"]:
    """The log-likelihood of a linear Gaussian system. Its gradient comes from the smoother.

    Args:
        system: The parameters.
        observations: Shape (frames, observed) or (sequences, frames, observed). NaN is missing.
        lengths: The frames in each sequence, of shape (sequences,). The rest is padding.
        parallel: Whether to use cyclic reduction, which is for long sequences on accelerators.

    Returns:
        Shape (sequences,), or a number for one sequence.

    Example:
        ```py
        gradient = jax.grad(kalman_log_likelihood)(system, observations)
        gradient.dynamics  # (state, state)
        ```
    """
    return _call(_log_likelihood, system, observations, lengths, parallel)


@in_precision_of("observations")
def kalman_filter(
    system: LinearGaussian, observations: ArrayLike, lengths: ArrayLike | None = None
) -> KalmanFiltered:
    """The Kalman filter: each state's moments given only the frames up to its own.

    Args:
        system: The parameters.
        observations: Shape (frames, observed) or (sequences, frames, observed). NaN is missing.
        lengths: The frames in each sequence, of shape (sequences,). The rest is padding.

    Returns:
        The `log_likelihood` of each sequence, and each frame's `means`, `covariances` and
        `log_predictive`.

    Example:
        ```py
        latest = kalman_filter(system, observations).means[-1]
        ```
    """
    return _call(_filter, system, observations, lengths, False)


@in_precision_of("observations")
def kalman_sample(
    key: PRNGKeyArray,
    system: LinearGaussian,
    observations: ArrayLike,
    lengths: ArrayLike | None = None,
    *,
    parallel: bool = False,
) -> Float[Array, "*sequences frames state"]:
    """Draw a path of a linear Gaussian system from its posterior. It has no derivative.

    Args:
        key: A JAX random key.
        system: The parameters.
        observations: Shape (frames, observed) or (sequences, frames, observed). NaN is missing.
        lengths: The frames in each sequence, of shape (sequences,). The rest is padding.
        parallel: Whether to use cyclic reduction, which is for long sequences on accelerators.

    Returns:
        States of shape (frames, state) or (sequences, frames, state), with zero on padding.

    Example:
        ```py
        path = kalman_sample(jax.random.key(0), system, observations)
        ```
    """
    return _call(_sample, system, observations, lengths, parallel, key)


def _call(
    kernel: Callable,
    system: LinearGaussian,
    observations: Any,
    lengths: ArrayLike | None,
    parallel: bool,
    *extra: Array,
) -> Any:
    system = LinearGaussian(
        *(p if p is None or hasattr(p, "shape") else np.asarray(p) for p in system)
    )
    check_system(system, np.shape(observations))
    lengths = check_lengths(np.shape(observations)[:-1], lengths)
    known = Known()
    on_host = jax.default_backend() == "cpu" or not isinstance(observations, jax.Array)
    if on_host and not any(isinstance(v, jax.core.Tracer) for v in (observations, lengths)):
        observations = observations if hasattr(observations, "shape") else np.asarray(observations)
        known = _known_pattern(np.asarray(observations), lengths)
    return rescued_on_demand(_run, kernel, known, parallel, system, observations, lengths, *extra)


def _known_pattern(observations: np.ndarray, lengths: Any) -> Known:
    """Looking at concrete data spares compiling the branches that it does not take."""
    frames = observations.shape[-2]
    if lengths is None and np.isfinite(observations).all():
        return Known(True, True, True)
    valid = np.arange(frames) < np.asarray(frames if lengths is None else lengths)[..., None]
    if (np.isinf(observations) & valid[..., None]).any():
        raise ValueError("an observation is infinite; write NaN for a missing value")
    seen = (~np.isnan(observations) & valid[..., None]).reshape(-1, *observations.shape[-2:])
    shared, whole = _find_pattern(seen, valid.reshape(-1, frames))
    return Known(bool(shared), bool(whole))


def _find_pattern(seen: Any, valid: Any) -> Pattern:
    return Pattern(
        (seen == seen[:1]).all() & (valid == valid[:1]).all(), (seen == seen[..., :1]).all()
    )


def _pattern(data: Observed, known: Known) -> Pattern:
    found = _find_pattern(data.seen, data.valid)
    shared, whole = (f if k is None else k for f, k in zip(found, known[:2], strict=True))
    system = data.system
    own_matrices = any(len(part) > 1 for part in (system.initial_cov, *system[2:6]))
    return Pattern(False if own_matrices and known.shared is None else shared, whole)


@partial(jax.jit, static_argnums=(0, 1, 2))
def _run(
    kernel: Callable,
    known: Known,
    parallel: bool,
    system: LinearGaussian,
    observations: Array,
    lengths: Array | None,
    *extra: Array,
) -> Any:
    data = arrange(
        system, observations, frame_mask(observations.shape[:-1], lengths).valid, known.complete
    )
    parallel = parallel or kalman_in_parallel(observations.shape[-2])
    result = kernel(data, known, parallel, *extra)
    return result if observations.ndim == 3 else jax.tree.map(lambda rows: rows[0], result)


def _accurate_filter(data: Observed) -> KalmanFiltered:
    return map_rows(square_root.run_filter, jax.lax.stop_gradient(data))


def _smooth_filter(data: Observed) -> KalmanFiltered:
    return map_rows(covariance.run_filter, data, _accurate_filter(data))


def _filter(data: Observed, known: Known, parallel: bool) -> KalmanFiltered:
    def fast(data: Observed) -> KalmanFiltered:
        result, trusted = information.run_filter(data, _pattern(data, known))
        return redo_unless(trusted, result, lambda: _accurate_filter(data))

    return with_derivative_of(_smooth_filter, fast)(data)


def _checked_smoother(data: Observed, known: Known, parallel: bool) -> tuple[KalmanSmoothed, Array]:
    """The posterior, and 1 if the fast solver found it or else 0."""

    def fast(data: Observed) -> tuple[KalmanSmoothed, Array]:
        result, _, trusted = information.smooth(data, _pattern(data, known), parallel)
        result = redo_unless(trusted, result, lambda: map_rows(square_root.smooth, data)[0])
        return result, trusted.astype(data.values.dtype)

    def smooth(data: Observed) -> tuple[KalmanSmoothed, Array]:
        result = map_rows(covariance.smooth, data, _accurate_filter(data))
        return result, jnp.zeros((), data.values.dtype)

    return with_derivative_of(smooth, fast)(data)


def _smoother(data: Observed, known: Known, parallel: bool) -> KalmanSmoothed:
    return _checked_smoother(data, known, parallel)[0]


@partial(jax.custom_jvp, nondiff_argnums=(1, 2))
def _log_likelihood(data: Observed, known: Known, parallel: bool) -> Array:
    return _smoother(data, known, parallel).log_likelihood


@_log_likelihood.defjvp
def _log_likelihood_jvp(known: Known, parallel: bool, primals: tuple, tangents: tuple) -> tuple:
    posterior, trusted = _checked_smoother(primals[0], known, parallel)

    def same_gradient(data: Observed) -> Array:
        return jax.lax.cond(
            trusted > 0,
            lambda d: information.expected_log_joint(d, _pattern(d, known).whole, posterior),
            jax.checkpoint(lambda d: _smooth_filter(d).log_likelihood),
            data,
        )

    return posterior.log_likelihood, jax.jvp(same_gradient, primals, tangents)[1]


def _sample(data: Observed, known: Known, parallel: bool, key: PRNGKeyArray) -> Array:
    data = jax.lax.stop_gradient(data)
    shape = (*data.values.shape[:2], data.system.initial_mean.shape[-1])
    noise = jax.random.normal(key, shape, data.values.dtype)
    _, draw, trusted = information.smooth(data, _pattern(data, known), parallel, noise)
    draw = redo_unless(trusted, draw, lambda: map_rows(square_root.smooth, data, noise)[1])
    return jnp.where(data.valid[..., None], draw, 0)  # type: ignore[arg-type]
