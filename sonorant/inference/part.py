"""Immutable pieces of a model that can be written as JSON and built again."""

import abc
import dataclasses
from typing import Any

import equinox as eqx
import jax
import numpy as np

_REGISTRY: dict[str, type["Part"]] = {}


class Part(eqx.Module):
    """A model or a piece of one. Its fields are plain values and are its constructor's keywords."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        _REGISTRY[cls._type_name()] = cls

    @classmethod
    def _type_name(cls) -> str:
        """Built-in parts are named without their module, so that they can move."""
        built_in = cls.__module__.startswith("sonorant.")
        return cls.__name__ if built_in else f"{cls.__module__}.{cls.__qualname__}"

    @property
    def built_in(self) -> bool:
        """Whether it and all its parts are the package's own, and so need no checking."""
        fields = (own if isinstance(own, tuple) else [own] for own in vars(self).values())
        parts = (own for field in fields for own in field if isinstance(own, Part))
        return type(self).__module__.startswith("sonorant.") and all(p.built_in for p in parts)

    def spec(self) -> dict[str, Any]:
        fields = {
            field.name: to_spec(getattr(self, field.name)) for field in dataclasses.fields(self)
        }
        return {"type": self._type_name(), **fields}


class AbstractStagedModel(Part):
    """A model with no conjugate structure, to which `fit` hands the whole job."""

    @abc.abstractmethod
    def fit_in_stages(self, data: Any, method: str | None, seed: int, **settings: Any) -> Any: ...


def to_spec(value: Any) -> Any:
    if isinstance(value, tuple):
        return list(map(to_spec, value))
    return value.spec() if isinstance(value, Part) else value


def from_spec(spec: Any) -> Any:
    """Build a part. Nothing is imported: its class must already be defined."""
    if isinstance(spec, list):
        return tuple(map(from_spec, spec))
    if not isinstance(spec, dict):
        return spec
    if spec["type"] not in _REGISTRY:
        raise ValueError(f"the model needs {spec['type']}; import or define it first")
    fields = {name: from_spec(value) for name, value in spec.items() if name != "type"}
    return _REGISTRY[spec["type"]](**fields)


def check_count(name: str, value: Any, least: int = 1, most: float = float("inf")) -> None:
    if not isinstance(value, int | np.integer) or value < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}")
    if value > most:
        raise ValueError(f"{name} can be at most {most}, not {value}")


def check_positive(name: str, value: Any, or_zero: bool = False) -> None:
    # Fits that share a compiled program get their settings, already checked, as arrays.
    if isinstance(value, jax.core.Tracer):
        return
    if isinstance(value, np.ndarray) and not value.ndim:
        value = value.item()
    in_range = isinstance(value, int | float | np.number) and 0 <= value < float("inf")
    if not in_range or (value == 0 and not or_zero):
        wanted = "zero or positive" if or_zero else "positive"
        raise ValueError(f"{name} must be {wanted}, not {value!r}")
