"""From each frame's belief about position and velocity to one smooth path.

y_t ~ N(y_{t-1} + velocity, its variance);   each frame's position is a noisy reading of y_t
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from sonorant.kernels.kalman import tridiagonal
from sonorant.models.factor_density import Filled

type Positions = Float[np.ndarray, "frames coordinates"]

# Every recording is solved in windows of this one size, so that one program serves them all.
_WINDOW, _MARGIN = 1024, 128


def with_velocities(positions: Positions) -> Float[np.ndarray, "frames 2*coordinates"]:
    """Velocity is the change per frame over five frames. A missing neighbour is held still."""
    padded = np.pad(positions, [(2, 2), (0, 0)], mode="edge")
    earlier, later = (np.where(np.isnan(p), positions, p) for p in (padded[:-4], padded[4:]))
    velocities = np.where(np.isnan(positions), np.nan, (later - earlier) / 4)
    return np.hstack([positions, velocities])


def smooth(beliefs: Filled) -> Filled:
    """The path, from beliefs laid out as by `with_velocities`."""
    (readings, velocities), (doubts, step_doubts) = (
        np.hsplit(part, 2) for part in (beliefs.mean, beliefs.sd**2)
    )
    ties = 2 / (step_doubts[1:] + step_doubts[:-1])
    pushes = ties * (velocities[1:] + velocities[:-1]) / 2
    parts = []
    for start in range(0, len(readings), _WINDOW - 2 * _MARGIN):
        first, kept = max(0, start - _MARGIN), min(start, _MARGIN)
        frames = slice(first, first + _WINDOW)
        steps = slice(first, first + _WINDOW - 1)
        padded = [
            np.pad(part, [(0, _WINDOW - len(part)), (0, 0)], constant_values=fill)
            for part, fill in (
                (readings[frames], 0),
                (doubts[frames], 1),
                (ties[steps], 0),
                (pushes[steps], 0),
            )
        ]
        with jax.enable_x64(True):
            parts.append(np.asarray(_solve(*padded))[:, kept : kept + _WINDOW - 2 * _MARGIN])
    return Filled(*np.concatenate(parts, 1)[:, : len(readings)])


@jax.jit
def _solve(readings: Array, doubts: Array, ties: Array, pushes: Array) -> Array:
    """Means and standard deviations. `ties[t]` is the precision of the step out of frame t."""
    diagonal = 1 / doubts + ties + jnp.roll(ties, 1, 0)
    linear = readings / doubts - pushes + jnp.roll(pushes, 1, 0)
    chain = tridiagonal.Tridiagonal(diagonal[:, None, None], -ties[:, None, None], linear[:, None])
    moments = tridiagonal.solve(chain)
    return jnp.stack([moments.means[:, 0], jnp.sqrt(moments.covariances[:, 0, 0])])
