"""Priors and fixed values that are stated for parameters by name, in a form that can be saved."""

import ast
import inspect
from collections.abc import Mapping
from typing import Any

import equinox as eqx
import numpy as np
import numpyro.distributions as dist

from sonorant.inference.part import Part


def _as_tuples(values: Any) -> Any:
    return tuple(map(_as_tuples, values)) if isinstance(values, list | tuple) else values


class Stated(Part):
    """A NumPyro distribution, by its `family` and named `arguments`; or else a fixed `value`."""

    family: str | None = eqx.field(default=None, static=True)
    arguments: tuple[tuple[str, Any], ...] = eqx.field(default=(), static=True)
    value: Any = eqx.field(default=None, converter=_as_tuples, static=True)

    @staticmethod
    def of(given: Any) -> "Stated":
        if isinstance(given, Stated):
            return given
        if not isinstance(given, dist.Distribution):
            values = np.asarray(given)
            if values.dtype.kind not in "biuf" or np.isnan(values).any():
                raise ValueError(f"a prior is a NumPyro distribution or numbers, not {given!r}")
            return Stated(value=values.astype(float).tolist())
        # A parameter gives its prior its own shape.
        if isinstance(given, dist.Independent | dist.ExpandedDistribution):
            return Stated.of(given.base_dist)
        family = type(given)
        if (
            getattr(dist, family.__name__, None) is not family
            or family is dist.TransformedDistribution
        ):
            raise ValueError(f"a {family.__name__} prior cannot be saved; write a program instead")
        own = inspect.signature(family.__init__).parameters
        names = [name for name in own if name not in ("self", "validate_args")]
        # Arguments that default to None are alternatives, such as a covariance and a precision.
        spare = [name for name in names if own[name].default is None][1:]
        kept = (name for name in names if name not in spare)
        return Stated(family.__name__, tuple((n, Stated.of(getattr(given, n))) for n in kept))

    def built(self) -> Any:
        """The distribution, or the value as an array."""
        if self.family is None:
            return np.array(self.value, float)
        return _family(self.family)(**{name: own.built() for name, own in self.arguments})

    def with_feature_axis(self) -> "Stated":
        """One value for each state as a column, which is how a single feature has them."""
        if self.family is not None:
            return Stated(self.family, tuple((n, a.with_feature_axis()) for n, a in self.arguments))
        return Stated.of(self.built()[:, None]) if np.ndim(self.value) == 1 else self


type Priors = tuple[tuple[str, Stated], ...]


def as_priors(value: Any) -> Priors:
    """From a dict, from its pairs, or from one or more texts such as "rates=Gamma(2, 0.1)"."""
    if isinstance(value, str):
        value = [value]
    items = value.items() if isinstance(value, Mapping) else value or ()
    pairs = [_parsed(item) if isinstance(item, str) else item for item in items]
    if len(dict(pairs)) < len(pairs):
        raise ValueError("a parameter is given two priors")
    return tuple((str(name), Stated.of(given)) for name, given in pairs)


def _parsed(text: str) -> tuple[str, Any]:
    """Only literals are evaluated, and only NumPyro's distributions are called."""
    name, _, stated = text.partition("=")
    try:
        node = ast.parse(stated.strip(), mode="eval").body
        if not isinstance(node, ast.Call):
            return name.strip(), ast.literal_eval(node)
        arguments = [np.array(ast.literal_eval(own), float) for own in node.args]
        named = {
            str(own.arg): np.array(ast.literal_eval(own.value), float) for own in node.keywords
        }
        family = _family(ast.unparse(node.func))
        return name.strip(), family(*arguments, **named, validate_args=True)
    except (SyntaxError, ValueError, TypeError) as error:
        raise ValueError(
            f"the prior {text!r} is not like 'rates=Gamma(2, 0.1)' or 'dynamics=1': {error}"
        ) from None


def _family(name: str) -> type[dist.Distribution]:
    family = getattr(dist, name, None)
    if not (isinstance(family, type) and issubclass(family, dist.Distribution)):
        raise ValueError(f"NumPyro has no distribution {name}")
    return family
