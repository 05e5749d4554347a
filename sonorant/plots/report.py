"""One self-contained HTML page about one or more fits."""

import json
import warnings
from collections.abc import Iterator, Mapping
from importlib import metadata, resources
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
import pandas as pd

from sonorant.inference import Fit
from sonorant.inference.comparison import Comparison
from sonorant.inference.draws import in_use
from sonorant.inference.findings import how_it_went, what_was_found
from sonorant.inference.part import to_spec
from sonorant.inference.table import estimate_table, parameter_table
from sonorant.models.phone_loop import PhoneLoop
from sonorant.plots.figures import PredictiveCheck, comparison_picture, has_transitions, pictures_of
from sonorant.plots.units import unit_cards
from sonorant.runtime.destinations import check_files_free
from sonorant.runtime.notices import SonorantWarning, recorded_notices
from sonorant.runtime.writing import atomically
from sonorant.speech.units import inventory

_MOST_PARAMETER_ROWS = 300
# An optimiser's intervals cost hundreds of draws, which past this would take minutes.
_MOST_VALUES_FOR_INTERVALS = 100_000
# Averages are told for so few states and frames, if they explain this share of the variance.
_MOST_STATES_TOLD, _MOST_FRAMES_TOLD, _LEAST_EXPLAINED = 6, 200_000, 0.2
_SAID_ELSEWHERE = "states_used_posterior", "data_notices"


def write_report(
    fits: Mapping[str, Fit] | Fit,
    path: str | Path,
    comparison: Comparison | None = None,
    *,
    intervals: bool = True,
    recordings: str | Path | None = None,
    clips: bool = True,
    overwrite: bool = False,
) -> None:
    """Write a page that says what each fit found and whether to trust it, with tables and pictures.

    The page is one file, with no scripts or outside links.

    Args:
        fits: One fit, or several by name.
        path: The HTML file to write.
        comparison: Their ranking, from `sonorant.compare`.
        intervals: After an optimiser, sample briefly to give the parameters intervals. That is
            done on up to 100,000 values, and not for a phone loop. A sampler's fit has them anyway.
        recordings: A phone loop's folder of audio, if it has moved since the fit.
        clips: Whether a phone loop's units get clips, which are the speakers' own voices.
        overwrite: Whether to replace an existing file.

    Example:
        ```py
        write_report(fits, "report.html", sonorant.compare(fits))
        ```
    """
    check_files_free([Path(path)], overwrite)
    named = {fits.model.name: fits} if isinstance(fits, Fit) else fits
    source = resources.files("sonorant.plots").joinpath("report.html").read_text(encoding="utf-8")
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    page = environment.from_string(source).render(
        version=metadata.version("sonorant"),
        comparison=comparison,
        comparison_picture=comparison and comparison_picture(comparison),
        runs=[
            _section(name, fit, intervals) | _units(fit, recordings, clips)
            for name, fit in named.items()
        ],
    )
    with atomically(Path(path)) as draft:
        draft.write_text(page, encoding="utf-8")


def _section(name: str, fit: Fit, intervals: bool) -> dict[str, Any]:
    check = PredictiveCheck.of(fit)
    settings = {"model": to_spec(fit.model), "method": fit.method, **fit.settings}
    summary = {key: value for key, value in fit.summary().items() if key not in _SAID_ELSEWHERE}
    return {
        "name": name,
        "converged": fit.converged,
        "found": [*what_was_found(fit), *_how_states_differ(fit)],
        "trust": [*how_it_went(fit), *_how_it_simulates(fit, check)],
        "notices": fit.notices,
        "parameters": _parameters(fit, intervals),
        "pictures": list(pictures_of(fit, check)),
        "states": _state_rows(fit),
        "summary": {key.replace("_", " "): _plain(value) for key, value in summary.items()},
        "settings": json.dumps(settings, indent=2, default=str),
        "loading": fit.data.settings,
        "columns": fit.data.feature_names,
        "sequences": fit.data.names,
    }


def _how_states_differ(fit: Fit) -> Iterator[str]:
    """The feature whose level best tells a few states apart, if any does."""
    data, used = fit.data, np.flatnonzero(in_use(fit.occupancy))
    if fit.program.structure.symbolic or data.settings.audio or data.settings.levels:
        return
    if not 2 <= len(used) <= _MOST_STATES_TOLD or data.num_frames > _MOST_FRAMES_TOLD:
        return
    frames = pd.DataFrame(np.concatenate(data.sequences), columns=data.feature_names)
    frames = frames.iloc[:, list(fit.program.structure.columns)]
    by_state = frames.groupby(np.concatenate(fit.states()))
    explained = (by_state.transform("mean").var() / frames.var()).fillna(0).to_numpy()
    if explained.max() > _LEAST_EXPLAINED:
        means = by_state.mean().iloc[:, explained.argmax()]
        told = [
            f"{_number(mean)} in state {state}" for state, mean in means.items() if state in used
        ]
        yield f"The states differ most in {means.name}, which averages {', '.join(told)}."


def _how_it_simulates(fit: Fit, check: PredictiveCheck | None) -> Iterator[str]:
    if check is None:
        yield "This program reads its own past, so it could not be checked by simulation."
        return
    shape, memory, names = check.distribution, check.persistence, fit.data.feature_names
    if shape.size > 1:
        yield (
            f"The model misses the distribution of {names[shape.feature]}: {shape.observed:.0%} of "
            f"its values lie below a certain point, against {shape.simulated:.0%} in simulations."
        )
    if memory.size > 1:
        yield (
            f"The model misses the persistence of {names[memory.feature]}: neighbouring frames "
            f"correlate by {memory.observed:.2f}, but by {memory.simulated:.2f} in simulations."
        )
    if max(shape.size, memory.size) > 1:
        yield "Intervals take the model to be right, so they may be too narrow."
    else:
        yield (
            "Its simulations resemble the data in each feature's distribution, and in the "
            "correlation of neighbouring frames. Nothing else was checked."
        )


def _parameters(fit: Fit, intervals: bool) -> dict[str, Any]:
    table, total = estimate_table(fit, _MOST_PARAMETER_ROWS)
    values = fit.data.num_frames * fit.data.num_features
    # A phone loop is judged by its units, and its thousands of parameters are seldom read.
    worthwhile = values <= _MOST_VALUES_FOR_INTERVALS and not isinstance(fit.model, PhoneLoop)
    remarks = ["These are estimates alone. The command sonorant summary adds intervals."]
    if total and (fit.sampled or (intervals and worthwhile)):
        quiet = warnings.catch_warnings(action="ignore", category=SonorantWarning)
        with quiet, recorded_notices() as doubts:
            table = parameter_table(fit, fit.typical_features(), 0.9, _MOST_PARAMETER_ROWS)
        source = "the draws" if fit.sampled else "a short run of a sampler around this optimum"
        remarks = [f"Low and high bound 90% intervals, from {source}.", *doubts]
    if total > len(table):
        remarks.append(f"These are the first {len(table)} of {total:,} rows.")
    if fit.program.structure.state_dim:
        remarks.append("What depends on the hidden state's arbitrary coordinates is left out.")
    columns = [column.replace("r_hat", "R-hat").replace("_", " ") for column in table.columns]
    rows = [(name, *map(_number, numbers)) for name, *numbers in table.itertuples(index=False)]
    return {"columns": columns, "rows": rows, "remarks": remarks}


def _number(value: float) -> str:
    if np.isnan(value):
        return ""
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def _state_rows(fit: Fit) -> list[tuple[int, float, float, float]]:
    """Each state in use: its share of the frames, chance of staying, and mean visit in frames."""
    if not has_transitions(fit):
        return []
    stay, shares = fit.parameters["transition"].diagonal(), fit.occupancy / fit.occupancy.sum()
    if "durations" in fit.outcome.features:
        # The last entry is the chance of lasting another full span and drawing again.
        chances = fit.parameters["durations"]
        span = chances.shape[1] - 1
        stay = 1 - (1 - chances[:, -1]) / (chances @ np.r_[1 : span + 1, span])
    return [
        (int(k), 100 * shares[k], stay[k], 1 / (1 - stay[k]) if stay[k] < 1 else np.inf)
        for k in np.flatnonzero(in_use(fit.occupancy))
    ]


def _units(fit: Fit, recordings: str | Path | None, clips: bool) -> dict[str, Any]:
    if not isinstance(fit.model, PhoneLoop):
        return {"units": []}
    audio = fit.data.settings.audio
    cards = unit_cards(inventory(fit, recordings), audio.rate if audio else None, clips)
    # A unit's chance of following itself says nothing of how long it lasts.
    return {"units": cards, "timed": bool(fit.data.period), "states": []}


def _plain(value: Any) -> str:
    if isinstance(value, dict):
        counts = [f"{key.replace('_', ' ')}: {count}" for key, count in value.items()]
        return ", ".join(counts) or "none"
    if isinstance(value, bool):
        return "yes" if value else "no"
    return f"{value:,.2f}" if isinstance(value, float) else str(value)
