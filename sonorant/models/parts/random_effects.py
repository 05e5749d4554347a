"""A parameter that varies among groups: each has a normal effect, on a scale that suits it."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jaxtyping import Array, Float
from numpyro.distributions import constraints
from numpyro.distributions.transforms import Transform, biject_to

from sonorant.distributions.families import unwrapped
from sonorant.distributions.probabilities import safe_log
from sonorant.distributions.sequences import ProgramData
from sonorant.distributions.sites import Probabilities

# How far groups are expected to differ: in logs or log odds, and as a share of a normal prior.
_SPREAD_OF_LOGS, _SPREAD_OF_NORMALS = 0.3, 0.1
_SHARES = "initial", "transition", "probabilities"


def support_of(prior: dist.Distribution) -> constraints.Constraint:
    return constraints.simplex if isinstance(prior, Probabilities) else unwrapped(prior).support


def by_row(
    site: str, value: Array, prior: dist.Distribution, axes: tuple[str, ...], data: ProgramData
) -> Array:
    """Each row's own value, with an axis for frames. A last group stands for new ones.

    `axes` names those of the value that no plate gives.
    """
    # Any prefix is added again.
    name, support, base = site.rpartition(".")[2], support_of(prior), unwrapped(prior)
    # A row of the value may have one spread among its entries, or even one effect.
    shifted: Callable[[Array, Array], Array]
    if name in _SHARES and support is constraints.simplex:
        shifted, one_spread, one_effect = _shifted_shares, True, False
    elif name == "durations":
        shifted, one_spread, one_effect = _lengthened, True, True
    elif support is constraints.positive_definite:
        shifted, one_spread, one_effect = _rescaled_covariances, True, True
    elif not support.event_dim:
        shifted, one_spread, one_effect = partial(_shifted_within, biject_to(support)), False, False
    else:
        raise ValueError(f"{site} cannot have random effects")

    def shape_and_axes(by_rows: bool) -> tuple[tuple[int, ...], tuple[str, ...]]:
        return (value.shape[:-1], axes[:-1]) if by_rows else (value.shape, axes)

    typical = _SPREAD_OF_NORMALS * base.scale if isinstance(base, dist.Normal) else _SPREAD_OF_LOGS
    shape, named = shape_and_axes(one_spread)
    around = dist.LogNormal(jnp.log(typical), 1).expand(shape).to_event(len(named))
    spread = jnp.asarray(numpyro.sample(f"{name}_spread", around, infer={"axes": named}))

    shape, named = shape_and_axes(one_effect)
    spread = jnp.expand_dims(spread, range(spread.ndim, len(shape) + 1))
    normal = dist.Normal(0, spread).expand((*shape, data.num_groups + 1)).to_event(len(named) + 1)
    effects = numpyro.sample(f"{name}_effects", normal, infer={"axes": (*named, "group")})

    each = shifted(value[..., None], jnp.asarray(effects))
    numpyro.deterministic(f"{name}_by_group", each)
    rows = jnp.moveaxis(each, -1, 0)[data.groups.clip(max=each.shape[-1] - 1)]
    return rows if name == "initial" else rows[:, None]


def _shifted_within(onto_support: Transform, value: Array, effects: Array) -> Array:
    return onto_support(onto_support.inv(value) + effects)


def _shifted_shares(shares: Float[Array, "*rows outcomes 1"], effects: Array) -> Array:
    return jax.nn.softmax(safe_log(shares) + effects, -2)


def _rescaled_covariances(
    covariances: Float[Array, "*states size size 1"], effects: Float[Array, "*states size groups"]
) -> Array:
    """Effects add to the log variances, and leave the correlations alone."""
    return covariances * jnp.exp((effects[..., None, :] + effects[..., None, :, :]) / 2)


def _lengthened(
    durations: Float[Array, "states outcomes 1"], effects: Float[Array, "states groups"]
) -> Array:
    """Effects add to the log odds that a visit goes on, at each of its frames."""
    later = jax.lax.cumsum(durations[:, 1:], 1, reverse=True)
    going_on = later * jnp.exp(effects[:, None])
    going_on = jnp.pad(going_on, ((0, 0), (0, 1), (0, 0)))
    total = jnp.maximum(durations + going_on, 1e-30)
    reached = jnp.cumprod(going_on / total, 1)
    return durations / total * jnp.concatenate([jnp.ones_like(reached[:, :1]), reached[:, :-1]], 1)
