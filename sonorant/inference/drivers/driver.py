"""What the drivers have in common."""

import abc
from typing import Any, ClassVar

import equinox as eqx
import jax
import numpy as np
from jaxtyping import PRNGKeyArray
from tqdm.auto import tqdm

from sonorant.inference.problem import Outcome


class AbstractDriver(eqx.Module):
    """The settings of an inference method."""

    name: ClassVar[str]
    # Whether `run` also takes a `Stream`.
    streams: ClassVar[bool] = False

    @abc.abstractmethod
    def run(self, problem: Any, rng: np.random.Generator, bar: tqdm) -> Outcome: ...


def keys_like[T](key: PRNGKeyArray, items: dict[str, T]) -> dict[str, PRNGKeyArray]:
    return dict(zip(sorted(items), jax.random.split(key, len(items)), strict=True))
