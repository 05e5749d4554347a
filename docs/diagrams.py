"""Draws the picture that opens each model's page. Usage: python docs/diagrams.py"""

from pathlib import Path
from typing import NamedTuple

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import BoxStyle, FancyArrowPatch, Patch

INK, OBSERVED = "#1f3b57", "#c5d6e6"
FRAMES = 5


class Node(NamedTuple):
    """`shape` is "circle" if it is continuous, and "square" if discrete."""

    x: float
    y: float
    label: str
    shape: str = "circle"
    observed: bool = False


class Diagram:
    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.arrows: list[tuple[Node, Node]] = []
        self.notes: list[tuple[float, str]] = []

    def row(self, y: float, symbol: str, note: str, shape: str, observed: bool) -> list[Node]:
        nodes = [Node(t, y, f"${symbol}_{t + 1}$", shape, observed) for t in range(FRAMES)]
        self.add(nodes, note)
        return nodes

    def add(self, nodes: list[Node], note: str) -> None:
        self.nodes += nodes
        self.notes.append((nodes[0].y, note))

    def frames(self, note: str = "frames", y: float = 0, symbol: str = "y") -> list[Node]:
        return self.row(y, symbol, note, "circle", True)

    def hidden(self, y: float, symbol: str, note: str, shape: str = "circle") -> list[Node]:
        return self.row(y, symbol, note, shape, False)

    def chain(self, y: float, symbol: str, note: str, shape: str = "circle") -> list[Node]:
        nodes = self.hidden(y, symbol, note, shape)
        self.link(nodes[:-1], nodes[1:])
        return nodes

    def visits(self, y: float, symbol: str, note: str, below: list[Node]) -> None:
        """Two visits, of three frames and of two."""
        first, second = (
            Node(1, y, f"${symbol}_1$", "square"),
            Node(3.5, y, f"${symbol}_2$", "square"),
        )
        self.add([first, second], note)
        self.link([first] * 3 + [second] * 2 + [first], [*below, second])

    def shared(self, symbol: str, note: str, frames: list[Node]) -> None:
        vector = Node(2, -1, f"${symbol}$")
        self.add([vector], note)
        self.link([vector] * FRAMES, frames)

    def link(self, sources: list[Node], targets: list[Node]) -> None:
        self.arrows += zip(sources, targets, strict=True)

    def save(self, name: str) -> None:
        heights = [node.y for node in self.nodes]
        low, high = min(heights) - 0.4, max(heights) + 0.4
        figure = Figure(figsize=(7.2, 0.8 * (high - low)))
        axes = figure.add_axes((0, 0, 1, 1), xlim=(-0.5, 8.5), ylim=(low, high))
        axes.set_axis_off()
        patches = {node: _draw(axes, node) for node in self.nodes}
        figure.draw_without_rendering()
        for source, target in self.arrows:
            ends = {"patchA": patches[source], "patchB": patches[target]}
            style = {"arrowstyle": "-|>", "mutation_scale": 11, "color": INK, "zorder": 4}
            axes.add_patch(FancyArrowPatch(source[:2], target[:2], **ends, **style))
        for y, note in self.notes:
            axes.text(4.7, y, note, va="center", color=INK)
        figure.savefig(Path(__file__).parent / "diagrams" / f"{name}.svg", metadata={"Date": None})


def _draw(axes: Axes, node: Node) -> Patch:
    box = {"boxstyle": BoxStyle(node.shape, pad=0.35), "edgecolor": INK}
    box["facecolor"] = OBSERVED if node.observed else "white"
    return axes.text(*node[:3], ha="center", va="center", size=12, bbox=box).get_bbox_patch()


def hmm(d: Diagram) -> None:
    d.link(d.chain(1, "z", "states, a Markov chain", "square"), d.frames())


def durations(d: Diagram) -> None:
    d.visits(1, "z", "visits, each with a state and a length", d.frames())


def lds(d: Diagram) -> None:
    states = d.chain(1, "x", "a continuous state")
    d.link(d.chain(2, "z", "regimes, which choose its dynamics", "square"), states)
    d.link(states, d.frames())


def factors(d: Diagram) -> None:
    frames = d.frames("frames, which are independent")
    d.link(d.hidden(1, "z", "components", "square"), frames)
    d.link(d.hidden(-1, "x", "factors"), frames)


def supervector(d: Diagram) -> None:
    frames = d.frames()
    d.link(d.chain(1, "z", "states", "square"), frames)
    d.shared("w", "the group's vector", frames)


def phone_loop(d: Diagram) -> None:
    frames, positions = d.frames(), d.hidden(1, "p", "positions within a unit, in order", "square")
    d.link(positions, frames)
    d.link([positions[t] for t in (0, 1, 3)], [positions[t] for t in (1, 2, 4)])
    d.visits(2, "u", "units, whose number is learnt", positions)
    d.shared("w", "the speaker's vector", frames)


def segment_model(d: Diagram) -> None:
    states = d.hidden(1, "x", "a state that begins afresh in each phone")
    d.link(states, d.frames())
    d.link([states[t] for t in (0, 1, 3)], [states[t] for t in (1, 2, 4)])
    d.visits(2, "q", "phones, with their lengths", states)


def tube(d: Diagram) -> None:
    frames, source = d.frames("harmonics and noise"), d.chain(1, "G", "pitch and glottal source")
    d.link(d.chain(2, "v", "voicing", "square"), source)
    d.link(source, frames)
    d.link(d.chain(-1, "H", "the vocal tract's resonances"), frames)


def separation(d: Diagram) -> None:
    frames, voice = (
        d.frames("the song's spectrum"),
        d.hidden(1, "V", "voice: a source times a filter"),
    )
    d.link(d.chain(2, "m", "melody", "square"), voice)
    d.link(voice, frames)
    d.link(d.hidden(-1, "A", "accompaniment: a few spectra"), frames)


def articulation(d: Diagram) -> None:
    mixture = d.hidden(0, "z", "a component, with its factors", "square")
    d.link(mixture, d.frames("sound, with its context", 1, "a"))
    d.link(mixture, d.frames("positions of the lips and tongue", -1, "y"))


def structure(d: Diagram) -> None:
    cepstra = d.hidden(1, "c", "cepstra, apart from any speaker")
    frames = d.frames()
    d.visits(2, "e", "events, whose distances are the structure", cepstra)
    d.link(cepstra, frames)
    d.shared("A, b", "the speaker's affine map", frames)


if __name__ == "__main__":
    # The same drawing then gives the same file.
    matplotlib.rcParams["svg.hashsalt"] = "sonorant"
    models = hmm, durations, lds, factors, supervector, phone_loop, segment_model, tube
    for model in (*models, separation, articulation, structure):
        model(diagram := Diagram())
        diagram.save(model.__name__.replace("_", "-"))
