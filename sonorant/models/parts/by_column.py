"""A different emission for each column, independent given the state."""

from dataclasses import replace
from typing import Any, Self

import numpy as np
from numpyro import handlers

from sonorant.data.batch import Batch
from sonorant.data.dataset import Dataset
from sonorant.data.encoding import Encoding, summarize
from sonorant.distributions.blocks import Regressor
from sonorant.distributions.columns import ByColumns
from sonorant.distributions.regressed import Inputs
from sonorant.distributions.sequences import ProgramData
from sonorant.models.parts.emissions import AbstractEmission, Categorical, Gaussian
from sonorant.models.parts.families import Bernoulli
from sonorant.models.parts.family import Family


class ByColumn(AbstractEmission):
    """The parameters of a column's part are named `column.parameter`."""

    columns: tuple[str, ...]
    parts: tuple[AbstractEmission, ...]

    def __check_init__(self) -> None:
        if not self.parts:
            raise ValueError("emission names no column")
        for column, part in zip(self.columns, self.parts, strict=True):
            if not isinstance(part, Family | Gaussian | Categorical):
                raise ValueError(f"{column}: {type(part).__name__} cannot be one column's emission")

    @property
    def takes_inputs(self) -> bool:  # type: ignore[override]
        return any(part.takes_inputs for part in self.parts)

    @property
    def loading(self) -> dict[str, Any]:
        pairs = zip(self.columns, self.parts, strict=True)
        factors = [name for name, part in pairs if isinstance(part, Categorical | Bernoulli)]
        return {"columns": self.columns, "factors": factors}

    def _each(self, data: Dataset) -> list[Dataset]:
        if data.num_features != len(self.columns):
            raise ValueError(
                f"the emission names {len(self.columns)} columns, but the data has "
                f"{data.num_features}"
            )
        return [
            replace(data, sequences=tuple(own[:, [index]] for own in data), columns=(name,))
            for index, name in enumerate(data.feature_names)
        ]

    def adapt(self, data: Dataset) -> tuple[Self, Encoding]:
        pairs = [part.adapt(own) for part, own in zip(self.parts, self._each(data), strict=True)]
        parts, encodings = zip(*pairs, strict=True)
        most = max(1 if own.symbols is None else own.symbols.size for own in encodings)
        symbols = np.full((len(parts), most), np.nan)
        for name, row, own in zip(self.columns, symbols, encodings, strict=True):
            if own.codebook is not None:
                raise ValueError(f"{name}: is not whole numbers or labels, so it has no categories")
            if own.symbols is not None:
                row[: own.symbols.size] = own.symbols[0]
        center, scale, noise = map(
            np.concatenate, zip(*(own[:3] for own in encodings), strict=True)
        )
        encoding = summarize(data)._replace(
            center=center, scale=scale, noise=noise, symbols=symbols
        )
        return replace(self, columns=data.columns or self.columns, parts=parts), encoding

    def _encoding_of(self, index: int, whole: Encoding) -> Encoding:
        own, part = slice(index, index + 1), self.parts[index]
        encoding = Encoding(whole.center[own], whole.scale[own], whole.noise[own])
        if isinstance(part, Categorical) and whole.symbols is not None:
            return encoding._replace(symbols=whole.symbols[own, : part.num_symbols])
        if isinstance(part, Family) and whole.mean is not None and whole.deviation is not None:
            return encoding._replace(mean=whole.mean[own], deviation=whole.deviation[own])
        return encoding

    def check(self, data: Dataset, encoding: Encoding) -> None:
        for index, own in enumerate(self._each(data)):
            self.parts[index].check(own, self._encoding_of(index, encoding))

    def sample(
        self,
        shape: dict[str, int],
        data: ProgramData,
        *regressors: Regressor,
        inputs: Inputs | None = None,
    ) -> ByColumns:
        emissions = []
        for index, (name, part) in enumerate(zip(self.columns, self.parts, strict=True)):
            own = replace(data, encoding=self._encoding_of(index, data.encoding))
            with handlers.scope(prefix=name, divider=".", hide_types=["plate"]):
                emissions.append(
                    part.sample(shape, own, inputs=inputs if part.takes_inputs else None)
                )
        return ByColumns(tuple(emissions), tuple((index,) for index in range(len(emissions))))

    def descriptors(self, rng: np.random.Generator, batch: Batch) -> np.ndarray:
        """Each column has a random weight, so that restarts differ in which they follow."""
        valid, columns = np.asarray(batch.valid), []
        for index, weight in enumerate(rng.dirichlet(np.ones(len(self.parts)))):
            alone = batch._replace(values=batch.values[..., [index]])
            own = np.nan_to_num(self.parts[index].descriptors(rng, alone))
            columns.append(own * np.sqrt(weight / (own[valid].var(0).sum() + 1e-12)))
        return np.concatenate(columns, -1)
