"""Pictures of speech structure. Each function draws on the matplotlib axes that it is given."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes

from sonorant.speech.structure import Assessment, Events, Imitation, SpeakerTree

_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")


def _label(axes: Axes, columns: Sequence[str] = (), rows: Sequence[str] = ()) -> None:
    for axis, names, turn in ((axes.xaxis, columns, 90), (axes.yaxis, rows, 0)):
        if len(names):
            axis.set_ticks(range(len(names)), names, rotation=turn, fontsize=8, parse_math=False)


def events_in_time(axes: Axes, events: Events) -> None:
    """Each event's mean while it is heard, with every feature standardised."""
    heard = [label for label in events.timing if label.text in events.names]
    if not heard:
        raise ValueError("these events have no timing, since they pool several recordings")
    means = (events.means - events.means.mean(0)) / (events.means.std(0) + 1e-12)
    for start, end, name in heard:
        column, extent = (
            means[events.names.index(name)][:, None],
            (start, end, 0.5, means.shape[1] + 0.5),
        )
        axes.imshow(column, "RdBu_r", aspect="auto", origin="lower", extent=extent, vmin=-3, vmax=3)
    centers = [(label.start + label.end) / 2 for label in heard]
    axes.secondary_xaxis("top").set_xticks(centers, [h.text for h in heard], parse_math=False)
    axes.set(xlim=(heard[0].start, heard[-1].end), xlabel="time", ylabel="feature")


def structure_matrix(axes: Axes, events: Events, draws: int = 200) -> None:
    """Distances above the diagonal, and the widths of their 90% intervals below it."""
    low, high = np.quantile(events.draws(draws), [0.05, 0.95], 0)
    image = axes.imshow(np.triu(events.structure()) + np.tril(high - low), "viridis")
    axes.figure.colorbar(image, ax=axes, label="√BD (above), 90% width (below)")
    _label(axes, events.names, events.names)


def stream_structures(axes: Axes, events: Events, width: int = 2) -> None:
    """A row for each stream of `width` features, and a column for each pair of events."""
    vectors = events.vector(width).reshape(-1, len(events) * (len(events) - 1) // 2)
    axes.figure.colorbar(axes.imshow(vectors, "viridis", aspect="auto"), ax=axes, label="√BD")
    _label(axes, rows=[f"{first + 1} to {first + width}" for first in range(len(vectors))])
    axes.set(xlabel="pair of events", ylabel="features")


def word_scores(axes: Axes, scores: np.ndarray, texts: Sequence[str]) -> None:
    """A structure recogniser's `scores`, with a dot on each utterance's best word."""
    image = axes.imshow(scores.T, "Blues", aspect="auto", vmin=0, vmax=1)
    axes.figure.colorbar(image, ax=axes, label="score")
    usable = np.flatnonzero(~np.isnan(scores[:, 0]))
    axes.plot(usable, scores[usable].argmax(1), ".", color=_COLOURS[1])
    _label(axes, rows=texts)
    axes.set_xlabel("utterance")


def sounds_to_practise(axes: Axes, assessment: Assessment) -> None:
    names, shares = zip(*assessment.ranking, strict=True)
    axes.bar(range(len(names)), shares, color=_COLOURS[0])
    _label(axes, names)
    axes.set(ylabel="share of the squared distance", title=f"distance {assessment.distance:.2f}")


def speaker_tree(axes: Axes, tree: SpeakerTree) -> None:
    from scipy.cluster.hierarchy import dendrogram

    found = dendrogram(tree.linkage, no_plot=True)
    # SciPy puts the leaves at 5, 15, 25 and so on.
    axes.plot((np.transpose(found["icoord"]) - 5) / 10, np.transpose(found["dcoord"]), _COLOURS[0])
    _label(axes, [tree.speakers[leaf] for leaf in found["leaves"]])
    axes.set_ylabel("Ward distance")


def speaker_map(axes: Axes, tree: SpeakerTree, kinds: Mapping[str, str] | None = None) -> None:
    """The speakers by classical scaling, coloured by any `kinds` that are known of them."""
    points, own = tree.coordinates(), np.array([(kinds or {}).get(s, "") for s in tree.speakers])
    for index, kind in enumerate(np.unique(own)):
        axes.scatter(*points[own == kind].T, color=_COLOURS[index % len(_COLOURS)], label=kind)
    for name, (x, y) in zip(tree.speakers, points, strict=True):
        axes.text(x, y, f" {name}", fontsize=6, parse_math=False)
    if kinds:
        axes.legend()
    axes.set_aspect("equal", "datalim")


def imitation_map(axes: Axes, target: Events, imitation: Imitation) -> None:
    """The target's events and their imitations, on the target's two principal axes."""
    center = target.means.mean(0)
    plane = np.linalg.svd(target.means - center)[2][:2].T
    before, mapped, after = (
        (e.means - center) @ plane for e in (target, imitation.baseline, imitation.events)
    )
    anchors = np.isin(target.names, imitation.anchors)
    axes.plot(*np.stack([before, after]).transpose(2, 0, 1), color="#cccccc", zorder=0)
    axes.scatter(*before.T, color=_COLOURS[0], label="target")
    axes.scatter(*after[anchors].T, color=_COLOURS[1], marker="s", label="anchors")
    axes.scatter(*after[~anchors].T, color=_COLOURS[2], label="placed by structure")
    axes.scatter(*mapped[~anchors].T, color=_COLOURS[2], marker="x", label="affine map alone")
    for name, (x, y) in zip(target.names, after, strict=True):
        axes.text(x, y, f" {name}", parse_math=False)
    axes.legend(fontsize=8)


def accuracy_under_warping(
    axes: Axes, alphas: Sequence[float], accuracies: Mapping[str, Sequence[float]]
) -> None:
    for index, (name, shares) in enumerate(accuracies.items()):
        style = {
            "color": _COLOURS[index % len(_COLOURS)],
            "linestyle": "-" if index < len(_COLOURS) else "--",
        }
        axes.plot(alphas, 100 * np.array(shares), marker="o", markersize=3, label=name, **style)  # type: ignore[arg-type]
    axes.set(xlabel="warp (positive raises the formants)", ylabel="words right (%)", ylim=(0, 101))
    axes.legend(fontsize=8, loc="center left", bbox_to_anchor=(1, 0.5))
