"""The parameters of a linear Gaussian state-space model, and what the Kalman kernels return."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float


class LinearGaussian(NamedTuple):
    """The parameters of a linear Gaussian state-space model.

    ```text
    x_0 ~ N(initial_mean, initial_cov)
    x_t ~ N(dynamics x_{t-1} + dynamics_bias, dynamics_cov)
    y_t ~ N(emission x_t + emission_bias, emission_cov)
    ```

    The initial distribution is that of the first frame's state, and may have a leading sequences
    axis. The other parameters may have a leading frames axis, or sequences and frames axes, and
    `dynamics[t]` leads into frame t. Covariances may be singular.

    Attributes:
        initial_mean: Shape (state,).
        initial_cov: Shape (state, state).
        dynamics: Shape (state, state).
        dynamics_cov: Shape (state, state).
        emission: Shape (observed, state).
        emission_cov: Shape (observed, observed).
        dynamics_bias: Shape (state,). None is zero.
        emission_bias: Shape (observed,). None is zero.

    Example:
        ```python
        import numpy as np

        from sonorant.kernels import LinearGaussian

        # A position with a drifting velocity, of which only the position is seen.
        system = LinearGaussian(
            initial_mean=np.zeros(2),
            initial_cov=np.eye(2),
            dynamics=np.array([[1.0, 1.0], [0.0, 1.0]]),
            dynamics_cov=np.diag([0.0, 0.01]),
            emission=np.array([[1.0, 0.0]]),
            emission_cov=np.eye(1),
        )
        ```
    """

    initial_mean: Any
    initial_cov: Any
    dynamics: Any
    dynamics_cov: Any
    emission: Any
    emission_cov: Any
    dynamics_bias: Any = None
    emission_bias: Any = None


class KalmanSmoothed(NamedTuple):
    """The result of `kalman_smoother`: the states given the whole sequence.

    Moments are zero on padding. For a single sequence there is no sequences axis.

    Attributes:
        log_likelihood: In nats, of shape (sequences,).
        means: Shape (sequences, frames, state).
        covariances: Shape (sequences, frames, state, state).
        cross_covariances: Entry t is the covariance of the state at frame t + 1 with that at frame
            t, so there is one frame fewer.
    """

    log_likelihood: Float[Array, " *sequences"]
    means: Float[Array, "*sequences frames state"]
    covariances: Float[Array, "*sequences frames state state"]
    cross_covariances: Float[Array, "*sequences frames-1 state state"]


class KalmanFiltered(NamedTuple):
    """The result of `kalman_filter`: each state given the frames up to its own.

    All are zero on padding. For a single sequence there is no sequences axis.

    Attributes:
        log_likelihood: In nats, of shape (sequences,).
        means: Shape (sequences, frames, state).
        covariances: Shape (sequences, frames, state, state).
        log_predictive: Each frame's log density given those before it, of shape
            (sequences, frames).
    """

    log_likelihood: Float[Array, " *sequences"]
    means: Float[Array, "*sequences frames state"]
    covariances: Float[Array, "*sequences frames state state"]
    log_predictive: Float[Array, "*sequences frames"]


class Observed(NamedTuple):
    """A batch in which every parameter has leading axes (#rows, #frames), and `values` are zero
    where they are not `seen`.
    """

    system: LinearGaussian
    values: Float[Array, "rows frames observed"]
    seen: Bool[Array, "#rows frames observed"]
    valid: Bool[Array, "#rows frames"]

    def frame(self, index: Array) -> LinearGaussian:
        """One row's parameters at a frame. Frame 0 steps from nothing to the initial state."""
        now = jax.tree.map(lambda part: part[index if len(part) > 1 else 0], self.system)
        return now._replace(
            dynamics=jnp.where(index == 0, 0, now.dynamics),
            dynamics_bias=jnp.where(index == 0, now.initial_mean, now.dynamics_bias),
            dynamics_cov=jnp.where(index == 0, now.initial_cov, now.dynamics_cov),
        )


def map_rows[T](function: Callable[..., T], *arguments: Any) -> T:
    """Apply a function of one row to every row. Arrays with a single row are shared."""
    rows = max(len(leaf) for leaf in jax.tree.leaves(arguments))
    axes = jax.tree.map(lambda leaf: 0 if len(leaf) == rows else None, arguments)
    arguments = jax.tree.map(lambda leaf: leaf if len(leaf) == rows else leaf[0], arguments)
    return jax.vmap(function, axes)(*arguments)


def own_shapes(state: int, observed: int) -> LinearGaussian:
    square = state, state
    return LinearGaussian(
        (state,), square, square, square, (observed, state), (observed,) * 2, (state,), (observed,)
    )


def check_system(system: LinearGaussian, shape: tuple[int, ...]) -> None:
    """Raise unless `system` suits observations of `shape`, and its known covariances are valid."""
    if len(shape) not in (2, 3) or not np.ndim(system.initial_mean):
        raise ValueError(
            "observations must be (frames, observed) or (sequences, frames, observed), and "
            f"initial_mean a vector; they are {shape} and {np.shape(system.initial_mean)}"
        )
    *rows, frames, observed = shape
    own = own_shapes(np.shape(system.initial_mean)[-1], observed)
    for name, part, last in zip(system._fields, system, own, strict=True):
        leading: list[tuple[int, ...]] = [(), tuple(rows)]
        if not name.startswith("initial"):
            leading = [(), *((*r, t) for r in ((), rows, (1,)) for t in (1, frames))]
        if part is not None and np.shape(part) not in [(*first, *last) for first in leading]:
            raise ValueError(
                f"{name} has shape {np.shape(part)}, but for observations of shape {shape} it "
                f"must be {last}, with optional leading axes"
            )
        known = name.endswith("cov") and not isinstance(part, jax.core.Tracer)
        if known and np.ndim(part) == 2:
            _check_covariance(name, np.asarray(part, float))


def _check_covariance(name: str, matrix: np.ndarray) -> None:
    scale = np.sqrt(abs(matrix.diagonal()))
    scale[scale == 0] = 1
    unit = matrix / np.outer(scale, scale)
    if not abs(unit - unit.T).max() < 1e-4 or np.linalg.eigvalsh(unit)[0] < -1e-4:
        raise ValueError(f"{name} must be symmetric and positive semidefinite")


def arrange(system: LinearGaussian, observations: Array, valid: Array, complete: bool) -> Observed:
    """Give every array its full axes and one dtype, and neutralise what is never used."""
    dtype = jnp.promote_types(
        jnp.result_type(observations, *jax.tree.leaves(system), float), jnp.float32
    )
    values = observations.astype(dtype).reshape(-1, *observations.shape[-2:])
    valid = valid.reshape(-1, values.shape[1])
    own, parts = own_shapes(system.initial_mean.shape[-1], values.shape[-1]), []
    for name, part, last in zip(system._fields, system, own, strict=True):
        part = jnp.zeros(last, dtype) if part is None else part.astype(dtype)
        if name.startswith("initial"):
            part = part.reshape(-1, 1, *last)
        part = jnp.expand_dims(part, range(2 + len(last) - part.ndim))
        if name.endswith("cov"):
            part = (part + part.mT) / 2
        if part.shape[1] > 1:
            used = valid if len(part) > 1 else valid.any(0, keepdims=True)
            used = used.at[:, 0].set(False) if name.startswith("dynamics") else used
            neutral = jnp.eye(last[0], dtype=dtype) if name.endswith("cov") else 0
            part = jnp.where(used.reshape(used.shape + (1,) * len(last)), part, neutral)
        parts.append(part)
    if complete:
        return Observed(LinearGaussian(*parts), values, jnp.ones_like(values[:1], bool), valid[:1])
    seen = ~jnp.isnan(values) & valid[..., None]
    return Observed(LinearGaussian(*parts), jnp.where(seen, values, 0), seen, valid)
