"""Ranking fits by how well they predict data that they have not seen."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from sonorant.data.dataset import Dataset
from sonorant.inference import notebook
from sonorant.inference.draws import spread
from sonorant.inference.fitting import job_of, run_all
from sonorant.inference.jobs import Job, sharing_programs
from sonorant.inference.part import check_count
from sonorant.inference.resources import Resources
from sonorant.inference.result import Fit
from sonorant.inference.validation import LEAST_UNITS, Terms, Validation, standard_error, summed
from sonorant.runtime.notices import listing, notify

if TYPE_CHECKING:
    import pandas

METHODS = ("auto", "held-out", "loo", "k-fold", "forward")
_LOO_DRAWS = 1000


class IncomparableError(ValueError):
    """Fits whose scores do not measure the same thing."""


class Ranking(NamedTuple):
    """One fit's row in a `Comparison`.

    Attributes:
        run: The fit's name.
        elpd: The log predictive density of unseen frames, in nats. Higher is better.
        se: Its standard error.
        elpd_diff: The difference from the best fit, which is zero or negative.
        se_diff: The standard error of that paired difference, usually far less than `se`.
        frames: How many observed frames were predicted.
        method: How they were kept unseen.
    """

    run: str
    elpd: float
    se: float
    elpd_diff: float
    se_diff: float
    frames: int
    method: str


@dataclass(frozen=True, repr=False)
class Comparison(Sequence[Ranking]):
    """The result of `compare`: a sequence of `Ranking`, best first, which prints as a table.

    Attributes:
        rankings: A row for each fit.
        reason: Why this method of validation was used.
    """

    rankings: tuple[Ranking, ...]
    reason: str

    @property
    def method(self) -> str:
        """One of "held-out", "loo", "k-fold" and "forward"."""
        return self.rankings[0].method

    @property
    def conclusion(self) -> str:
        """Which fit predicts best, and whether that could be chance, in a sentence or two."""
        best, *others = self.rankings
        if not others:
            return f"{best.run} scores {best.elpd / best.frames:.3f} nats a frame on unseen data."
        close = [other.run for other in others if -other.elpd_diff <= 2 * other.se_diff]
        lead = f"{best.run} predicts unseen data best"
        if close:
            return (
                f"{lead}, but the data cannot tell it from {listing(close)}: the difference is "
                "within two standard errors."
            )
        second = others[0]
        return (
            f"{lead}. It leads {second.run} by {-second.elpd_diff:.1f} nats, with a standard "
            f"error of {second.se_diff:.1f}."
        )

    def to_pandas(self) -> "pandas.DataFrame":
        """The rankings as a DataFrame, with the fields of `Ranking` as its columns."""
        import pandas as pd

        return pd.DataFrame(self.rankings)

    def __getitem__(self, index: Any) -> Any:
        return self.rankings[index]

    def __len__(self) -> int:
        return len(self.rankings)

    def __repr__(self) -> str:
        width = max(3, *(len(ranking.run) for ranking in self))
        lines = ["run".ljust(width) + "".join(f"{name:>13}" for name in Ranking._fields[1:5])]
        lines += [r.run.ljust(width) + "".join(f"{value:13.1f}" for value in r[1:5]) for r in self]
        return "\n".join([*lines, self._about_method()])

    def _repr_html_(self) -> str:
        scores = notebook.table(self.to_pandas().drop(columns=["frames", "method"]), "{:.1f}")
        return notebook.paragraph(self.conclusion, self._about_method()) + scores

    def _about_method(self) -> str:
        return f"Method: {self.method}, on {self[0].frames} frames. {self.reason}"


def compare(
    fits: Mapping[Any, Fit] | Sequence[Fit],
    held_out: Any = None,
    *,
    method: str = "auto",
    folds: int = 5,
    progress: bool | None = None,
) -> Comparison:
    """Rank fits of the same data by expected log predictive density, never by their objectives.

    `method` is one of:

    - "held-out": score `held_out`. This is the default if it is given.
    - "loo": leave out one sequence (or group) at a time, by Pareto-smoothed importance sampling.
      This is the default if it can be trusted.
    - "k-fold": fit again without each of `folds` parts of the sequences (or groups).
    - "forward": fit again to the start of each sequence and predict what follows, `folds` times.
      This is the default when there are fewer sequences than folds.

    Args:
        fits: A list of fits, or a dict that names them. They may be of any models and methods.
        held_out: Data that none was fitted to, as anything that `sonorant.load` takes.
        method: One of the above, or "auto" for the cheapest that can be trusted.
        folds: How many times each model is fitted again, under "k-fold" and "forward".
        progress: Show a bar on standard error; by default only in a terminal or notebook.

    Returns:
        The ranking, best first.

    Example:
        ```py
        fits = {count: sonorant.fit(GaussianHMM(count), data) for count in (2, 3, 4)}
        print(sonorant.compare(fits).conclusion)
        ```
    """
    named = {str(k): v for k, v in fits.items()} if isinstance(fits, Mapping) else _by_model(fits)
    if method not in METHODS:
        raise ValueError(f"method must be one of {listing(METHODS)}, not {method!r}")
    check_count("folds", folds, least=2)
    check_comparable(named)
    data, reason = next(iter(named.values())).data, "It was asked for."
    if held_out is not None or method == "held-out":
        if held_out is None or method not in ("auto", "held-out"):
            raise ValueError("held-out data and the method 'held-out' go together")
        unseen = next(iter(named.values())).load(held_out)
        check_unseen(data, unseen)
        terms = {name: summed(unseen, fit.log_predictive(unseen)) for name, fit in named.items()}
        return rank(
            terms, int(unseen.observed_lengths.sum()), "held-out", "Held-out data was given."
        )
    if method in ("auto", "loo"):
        terms, doubt = _leave_one_out(named)
        if not doubt:
            return rank(
                terms, int(data.observed_lengths.sum()), "loo", "Every Pareto k is low enough."
            )
        reason = f"Importance sampling cannot be trusted: {doubt}."
        if method == "loo":
            notify(f"{reason} The models are fitted again instead.")
        method = "auto"
    validation = Validation.of(data, method, folds)
    terms = _validated(named, validation, progress)
    return rank(terms, validation.frames, validation.method, reason)


def _by_model(fits: Sequence[Fit]) -> dict[str, Fit]:
    return {f"{index}: {fit.model.name}": fit for index, fit in enumerate(fits)}


def check_comparable(fits: Mapping[str, Fit | Job]) -> None:
    if not fits:
        raise ValueError("there are no fits to compare")
    (first_name, first), *others = fits.items()
    for name, fit in others:
        a, b = first.data, fit.data
        if a.settings.audio != b.settings.audio or a.num_features != b.num_features:
            raise IncomparableError(f"{first_name} and {name} were fitted to different features")
        same = a is b or (
            len(a) == len(b)
            and all(np.array_equal(*pair, equal_nan=True) for pair in zip(a, b, strict=True))
        )
        if not same or not np.array_equal(a.group_index, b.group_index):
            raise IncomparableError(f"{first_name} and {name} were fitted to different data")
        own, other = first.program.structure, fit.program.structure
        codebooks = [one.program.encoding.codebook for one in (first, fit)]
        if own.symbolic != other.symbolic or not np.array_equal(*codebooks):  # type: ignore[arg-type]
            raise IncomparableError(
                f"{first_name} and {name} score different things: probabilities of symbols can "
                "be compared only with those of the same symbols"
            )
        if sorted(own.columns) != sorted(other.columns):
            raise IncomparableError(f"{first_name} and {name} score different features")


def check_unseen(train: Dataset, test: Dataset) -> None:
    """Training data favours the model that overfits most. Short sequences may match by chance."""
    seen = {frames.astype(float).tobytes() for frames in train if frames.size >= 50}
    repeats = [
        n
        for n, frames in zip(test.names, test, strict=True)
        if frames.astype(float).tobytes() in seen
    ]
    if repeats:
        notify(f"Held out, but also trained on, which flatters large models: {listing(repeats)}.")


def rank(terms: dict[str, Terms], frames: int, method: str, reason: str) -> Comparison:
    def total(values: Terms) -> tuple[float, float]:
        return float(values.sum()), standard_error(values)

    order = sorted(terms, key=lambda name: -terms[name].sum())
    best = terms[order[0]]
    rankings = (
        Ranking(name, *total(terms[name]), *total(terms[name] - best), frames, method)
        for name in order
    )
    return Comparison(tuple(rankings), reason)


def _leave_one_out(fits: dict[str, Fit]) -> tuple[dict[str, Terms], str | None]:
    """Each fit's terms, or why they would be wrong."""
    data = next(iter(fits.values())).data
    if len(data.group_names) < LEAST_UNITS:
        return (
            {},
            f"it needs {LEAST_UNITS} sequences or groups, and there are {len(data.group_names)}",
        )
    for name, fit in fits.items():
        if not fit.sampled:
            return (
                {},
                f"it needs draws from the exact posterior, and {name} was fitted by {fit.method}",
            )
        if not fit.converged:
            return {}, f"{name} did not converge"
    import arviz_base
    import arviz_stats

    terms = {}
    for name, fit in fits.items():
        scores = fit.log_likelihoods(None, spread(fit.outcome.features, _LOO_DRAWS))
        table = np.array(
            [np.bincount(data.group_index, [s.sum() for s in draw]) for draw in scores]
        )
        efficiency = min(1.0, fit.diagnostics["effective_draws"] / len(table))
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            tree = arviz_base.from_dict({"log_likelihood": {"observations": table[None]}})
            result = arviz_stats.loo(tree, pointwise=True, reff=efficiency)
        worst = float(result.pareto_k.max(skipna=False))
        if not worst <= result.good_k:
            return {}, f"Pareto k reaches {worst:.2f} for {name}"
        terms[name] = result.elpd_i.to_numpy()[:, None]
    return terms, None


def _validated(
    fits: dict[str, Fit], validation: Validation, progress: bool | None
) -> dict[str, Terms]:
    folds = range(validation.folds)
    jobs = [validation.training(job_of(fit), fold) for fit in fits.values() for fold in folds]

    def scored(index: int, work: Callable[[], Fit]) -> tuple[Terms, bool]:
        result = work()
        return validation.terms(result, index % len(folds)), result.converged

    results, terms = iter(run_all(sharing_programs(jobs), Resources(), scored, progress)), {}
    for name, fit in fits.items():
        parts, converged = zip(*(next(results) for _ in folds), strict=True)
        terms[name] = np.sum(parts, 0)
        if failed := converged.count(False):
            notify(f"{failed} refits of {fit.model.name} by {fit.method} did not converge.")
    return terms
