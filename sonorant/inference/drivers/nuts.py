"""The driver `nuts`."""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, PRNGKeyArray

from sonorant.inference.draws import Point, observe
from sonorant.inference.drivers.mcmc import AbstractSampler
from sonorant.inference.part import check_count
from sonorant.inference.problem import Problem
from sonorant.kernels.numerics import matmul
from sonorant.runtime.compiled import compiled, compiled_briefly
from sonorant.runtime.devices import to_host
from sonorant.runtime.parallel import HANDLER_STACK

# Past this many coordinates, a dense change of them costs more than it saves.
_MOST_ROUNDED = 500
_NEAR = 1e-3
# Priors have about unit scale, so a flatter direction is flat only nearby.
_LEAST_CURVATURE = 1.0


class _State(NamedTuple):
    """NumPyro's `chain` holds an offset from the `start`, along the `axes` if there are any."""

    start: Point
    axes: Any
    chain: Any


class NUTS(AbstractSampler):
    """The method "nuts": NumPyro's No-U-Turn sampler, with the discrete states summed out.

    Up to 500 parameters are first rescaled by the curvature at the chain's start, so that even
    early draws take few steps. Pass these settings to `sonorant.fit` as keywords.

    Attributes:
        chains: The number of chains. One alone cannot show convergence.
        warmup: The draws that each chain discards.
        draws: The draws that each chain keeps. By default it takes 250, and doubles that until
            R-hat is at most 1.01 with 400 effective draws, or it reaches `max_draws`.
        restarts: The runs of "vi" among which the chains' starts are chosen. The default is two for
            each chain, or one on over 200,000 values.
        target_accept_prob: The acceptance rate for which warm-up tunes the step size. Raise it if
            draws diverge.
        max_tree_depth: A draw takes fewer than 2 to this power of leapfrog steps.
        max_draws: The limit on the doubling of `draws`. The default falls from 2,000 to 1,000 as
            the data grows.

    Example:
        ```py
        fit = sonorant.fit(HMM(2, "student-t"), data, "nuts", target_accept_prob=0.95)
        ```
    """

    name: ClassVar[str] = "nuts"
    most_draws: ClassVar[int] = 2000
    chains: int = 4
    warmup: int = 300
    draws: int | None = None
    restarts: int | None = None
    target_accept_prob: float = 0.85
    max_tree_depth: int = 8
    max_draws: int | None = None

    def __check_init__(self) -> None:
        check_count("max_tree_depth", self.max_tree_depth)
        if not 0 < self.target_accept_prob < 1:
            raise ValueError(
                f"target_accept_prob must be above 0 and below 1, not {self.target_accept_prob}"
            )

    def _start(
        self, problem: Problem, point: Point, axes: Array | None, first: Any, key: PRNGKeyArray
    ) -> tuple[Any, Any]:
        import numpyro.infer
        from numpyro.infer.util import ParamInfo

        kernel = numpyro.infer.NUTS(
            potential_fn=lambda offset: _potential(problem, point, _along(axes, offset)),
            step_size=0.05 if axes is None else 0.3,
            target_accept_prob=self.target_accept_prob,
            max_tree_depth=self.max_tree_depth,
        )
        return kernel, kernel.init(key, self.warmup, ParamInfo(*first), (), {})

    def init(self, problem: Problem, point: Point, key: PRNGKeyArray) -> _State:
        size = sum(own.size for own in point.sites().values())
        if not size:
            raise ValueError("every parameter is frozen, so there is nothing to sample")

        def with_slope(offset: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            return to_host(_with_slope(problem, point, offset))

        origin = np.zeros(size)
        value, slope = with_slope(origin)
        axes = _round_axes(lambda at: with_slope(at)[1], size) if size <= _MOST_ROUNDED else None
        first = origin, value, slope if axes is None else slope @ axes
        return _State(point, axes, _first_state(self, problem, point, axes, first, key))

    def step(
        self, problem: Problem, state: _State, reference: Array, key: PRNGKeyArray
    ) -> tuple[_State, dict[str, Any]]:
        # A NumPyro kernel must be initialised before use; the unused state is compiled away.
        start, axes, chain = state
        here = chain.z, chain.potential_energy, chain.z_grad
        chain = self._start(problem, start, axes, here, key)[0].sample(chain, (), {})
        point = _moved(start, _along(axes, chain.z))
        return _State(start, axes, chain), observe(problem, point, reference, key)[1] | {
            "diverging": chain.diverging,
            "energy": chain.energy,
            "lp": -chain.potential_energy,
            "n_steps": chain.num_steps,
            "tree_depth": jnp.ceil(jnp.log2(chain.num_steps + 0.5)).astype(int),
            "reached_max_treedepth": chain.num_steps >= 2**self.max_tree_depth - 1,
            "acceptance_rate": chain.accept_prob,
            "step_size": jnp.asarray(chain.adapt_state.step_size),
        }


def _along(axes: Array | None, offset: Array) -> Array:
    return offset if axes is None else matmul(axes, offset)


def _moved(point: Point, offset: Array) -> Point:
    flat, unravel = ravel_pytree(point.sites())
    return point.with_sites(unravel((flat + offset).astype(flat.dtype)))


def _potential(problem: Problem, point: Point, offset: Array) -> Array:
    from numpyro.infer.util import potential_energy

    with HANDLER_STACK:
        return potential_energy(problem.unconstrained, (), {}, _moved(point, offset).sites())


@compiled
def _with_slope(problem: Problem, point: Point, offset: Array) -> tuple[Array, Array]:
    return jax.value_and_grad(_potential, 2)(problem, point, offset)


@compiled_briefly
def _first_state(sampler: NUTS, *arguments: Any) -> Any:
    return sampler._start(*arguments)[1]


def _round_axes(slope: Callable[[np.ndarray], np.ndarray], size: int) -> np.ndarray:
    """Columns along which the potential has unit curvature, from differences of its slope."""
    hessian = np.array([slope(step) - slope(-step) for step in _NEAR * np.eye(size)]) / (2 * _NEAR)
    hessian = np.nan_to_num(hessian + hessian.T, posinf=0, neginf=0) / 2
    sizes, axes = np.linalg.eigh(hessian)
    # The symmetric root keeps each coordinate nearest its own, for warm-up to scale.
    return axes / np.sqrt(np.maximum(abs(sizes), _LEAST_CURVATURE)) @ axes.T
