"""One self-contained HTML page about one or more fits."""

import base64
import io
import json
from collections.abc import Callable, Iterator, Mapping
from importlib import metadata, resources
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import numpy as np
from matplotlib.figure import Figure

from sonorant.inference import Fit
from sonorant.inference.comparison import Comparison
from sonorant.inference.draws import in_use
from sonorant.inference.part import to_spec
from sonorant.models.phone_loop import PhoneLoop
from sonorant.plots import checks, states
from sonorant.plots.graph import transition_graph
from sonorant.plots.squares import transition_diagram
from sonorant.plots.units import unit_cards
from sonorant.runtime.destinations import check_files_free
from sonorant.runtime.writing import atomically
from sonorant.speech.units import inventory

_SIMULATED_VALUES = 20_000_000
_MOST_STATE_ROWS = 60


class _Picture(NamedTuple):
    caption: str
    png: str
    wide: bool


def write_report(
    fits: Mapping[str, Fit] | Fit,
    path: str | Path,
    comparison: Comparison | None = None,
    *,
    recordings: str | Path | None = None,
    clips: bool = True,
    overwrite: bool = False,
) -> None:
    """Write the pictures, diagnostics and settings of each fit, below their `comparison`.

    A phone loop's units have `clips` of the speakers' voices, from the folder of `recordings` or
    else from where the fit found them.
    """
    check_files_free([Path(path)], overwrite)
    named = {fits.model.name: fits} if isinstance(fits, Fit) else fits
    source = resources.files("sonorant.plots").joinpath("report.html").read_text(encoding="utf-8")
    template = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined).from_string(
        source
    )
    caption = "Differences from the best fit, with two standard errors."
    page = template.render(
        version=metadata.version("sonorant"),
        comparison=comparison,
        comparison_picture=comparison and _draw(caption, checks.comparison, comparison, wide=True),
        runs=[_section(name, fit) | _units(fit, recordings, clips) for name, fit in named.items()],
    )
    with atomically(Path(path)) as draft:
        draft.write_text(page, encoding="utf-8")


def _draw(caption: str, plot: Callable[..., None], *arguments: Any, wide: bool = False) -> _Picture:
    figure = Figure(figsize=(10, 3) if wide else (4.9, 3.6), layout="constrained")
    axes = figure.subplots()
    axes.spines[["top", "right"]].set_visible(False)
    plot(axes, *arguments)
    figure.savefig(buffer := io.BytesIO(), format="png", dpi=160)
    return _Picture(caption, base64.b64encode(buffer.getvalue()).decode(), wide)


def _has_transitions(fit: Fit) -> bool:
    return np.shape(fit.parameters.get("transition", ())) == fit.occupancy.shape * 2


def _pictures(fit: Fit) -> Iterator[_Picture]:
    if len(fit.occupancy) > 1:
        yield _draw("The states of the first sequence.", states.segmentation, fit, wide=True)
    if fit.program.structure.state_dim:
        yield _draw("The continuous state, with 90% bands.", states.trajectories, fit, wide=True)
    if _has_transitions(fit):
        yield _draw("How often each move is made, by area.", transition_diagram, fit)
        yield _draw(
            "Moves that make up over a tenth of a state's departures.", transition_graph, fit
        )
    if not fit.program.structure.reads_values:
        yield from _predictive_checks(fit)
    yield _draw("The objective during the fit.", checks.objective_trace, fit)
    if fit.states_used_posterior and len(fit.occupancy) > 1:
        yield _draw("The posterior of the number of states in use.", checks.states_used, fit)


def _predictive_checks(fit: Fit) -> Iterator[_Picture]:
    count = int(np.clip(_SIMULATED_VALUES // (fit.data.num_frames * fit.data.num_features), 5, 60))
    caption = f"The first feature's {{}}, and the 90% band of {count} simulated data sets."
    checked = fit, fit.simulate(count), min(fit.program.structure.columns)
    yield _draw(caption.format("distribution"), checks.distribution_check, *checked)
    yield _draw(caption.format("autocorrelation"), checks.autocorrelation_check, *checked)


def _state_rows(fit: Fit) -> list[tuple[int, float, float, float]]:
    """Each state in use: its share of the frames, chance of staying, and mean visit in frames."""
    if not _has_transitions(fit):
        return []
    stay, shares = fit.parameters["transition"].diagonal(), fit.occupancy / fit.occupancy.sum()
    if "durations" in fit.outcome.features:
        # The last entry is the chance of lasting another full span and drawing again.
        chances = fit.parameters["durations"]
        span = chances.shape[1] - 1
        stay = 1 - (1 - chances[:, -1]) / (chances @ np.r_[1 : span + 1, span])
    used = np.flatnonzero(in_use(fit.occupancy))[:_MOST_STATE_ROWS]
    return [
        (int(k), 100 * shares[k], stay[k], 1 / (1 - stay[k]) if stay[k] < 1 else np.inf)
        for k in used
    ]


def _section(name: str, fit: Fit) -> dict[str, Any]:
    summary = {key: value for key, value in fit.summary().items() if key != "states_used_posterior"}
    settings = {"model": to_spec(fit.model), "method": fit.method, **fit.settings}
    return {
        "name": name,
        "converged": fit.converged,
        "summary": {
            key.replace("_", " "): f"{value:,.2f}" if isinstance(value, float) else _plain(value)
            for key, value in summary.items()
        },
        "pictures": list(_pictures(fit)),
        "states": _state_rows(fit),
        "settings": json.dumps(settings, indent=2, default=str),
        "loading": fit.data.settings,
        "columns": fit.data.feature_names,
        "sequences": fit.data.names,
    }


def _units(fit: Fit, recordings: str | Path | None, clips: bool) -> dict[str, Any]:
    if not isinstance(fit.model, PhoneLoop):
        return {"units": []}
    audio = fit.data.settings.audio
    cards = unit_cards(inventory(fit, recordings), audio.rate if audio else None, clips)
    # A unit's chance of following itself says nothing of how long it lasts.
    return {"units": cards, "timed": bool(fit.data.period), "states": []}


def _plain(value: Any) -> str:
    if isinstance(value, dict):
        return (
            ", ".join(f"{key.replace('_', ' ')}: {count}" for key, count in value.items()) or "none"
        )
    return ("no", "yes")[value] if isinstance(value, bool) else str(value)
