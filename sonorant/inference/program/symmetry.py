"""How a program's sites belong to its states, found by trying values."""

import itertools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from sonorant.distributions.blocks import state_axes
from sonorant.distributions.hidden_chain import HiddenChain
from sonorant.distributions.sequences import ProgramData
from sonorant.distributions.sites import AbstractConjugateSite
from sonorant.inference.program.running import log_densities, run
from sonorant.inference.program.structure import Site, Structure
from sonorant.runtime.compiled import compiled

_MOST_TRIALS = 2000
_FRAMES_COMPARED = 50

type StateAxes = dict[str, tuple[int, ...]]
type Values = dict[str, np.ndarray]


@compiled
def _evaluate(
    program: Callable, training: ProgramData, structure: Structure, values: Values
) -> tuple[dict[str, Array], Any]:
    """The log priors, and for a plain chain its moves and its emission's terms."""
    trace = run(program, training, values)
    process, sites = trace.process(structure.columns), trace.latent | trace.factors
    # Sticks prefer low numbers, and the drivers know it.
    priors = {
        name: log_densities(site)
        for name, site in sites.items()
        if not isinstance(site["fn"], AbstractConjugateSite)
    }
    if not isinstance(process, HiddenChain):
        return priors, None
    terms = process.emission.terms(training.batch)[:, :_FRAMES_COMPARED]
    return priors, (terms, *process.chain.moves[:2])


def find_state_axes(
    program: Callable, training: ProgramData, structure: Structure, values: Values
) -> StateAxes | None:
    """The axes whose renumbering renumbers the chain and leaves the prior as it was.

    There are none if the program tells its states apart, as an ordered prior does. An axis may
    have the states' size by chance, so each choice is tried at `values`, which are a random draw.
    """
    count = structure.num_states
    if count is None:
        return None
    priors, chain = jax.device_get(_evaluate(program, training, structure, values))
    if chain is None:
        return {} if len(structure.updated("conjugate")) == len(structure.sites) else None
    terms, initial, transition = chain

    def holds(axes: StateAxes, order: np.ndarray) -> bool:
        moved = dict(values)
        for name, own in axes.items():
            for axis in own:
                moved[name] = moved[name].take(order, axis)
        found, chain = jax.device_get(_evaluate(program, training, structure, moved))
        pairs = zip(
            (sum(map(np.sum, found.values())), *chain),
            (
                sum(map(np.sum, priors.values())),
                terms[:, :, order],
                initial[..., order],
                transition[..., order, :][..., order],
            ),
            strict=True,
        )
        return all(np.allclose(a, b, 1e-9, 1e-9) for a, b in pairs)

    # A cycle and one swap generate every order.
    orders = np.roll(np.arange(count), 1), np.r_[1, 0, 2:count][-count:]
    choices = {site.name: _choices(site, count) for site in structure.sites}
    for choice in itertools.islice(itertools.product(*choices.values()), _MOST_TRIALS):
        axes = dict(zip(choices, choice, strict=True))
        if all(holds(axes, order) for order in orders):
            return axes
    return None


def _choices(site: Site, num_states: int) -> list[tuple[int, ...]]:
    named = state_axes(site.axes)
    axes = [axis for axis, size in enumerate(site.shape) if size == num_states]
    found = [own for count in (1, 2, 0) for own in itertools.combinations(axes, count)]
    return [own for own in found if set(named) <= set(own)]


def cells_are_independent(
    program: Callable, training: ProgramData, structure: Structure, values: Values, others: Values
) -> bool:
    """Whether changing one cell leaves the scores and the priors of all the others as they were."""
    names, cells = [site.name for site in structure.updated("by state")], structure.cells

    def by_cell(values: Values) -> np.ndarray | None:
        priors, chain = jax.device_get(_evaluate(program, training, structure, values))
        if chain is None or chain[0].shape[2 : 2 + len(cells)] != cells:
            return None
        parts = [np.moveaxis(chain[0], (0, 1), (-2, -1)), *(priors[name] for name in names)]
        return np.concatenate([own.reshape(*cells, -1) for own in parts], -1)

    if (before := by_cell(values)) is None:
        return False
    for cell in np.ndindex(cells):
        changed = np.zeros(cells, bool)
        changed[cell] = True
        moved = {name: values[name].copy() for name in names}
        for name in names:
            moved[name][cell] = others[name][cell]
        after: Any = by_cell(values | moved)
        if not np.allclose(before[~changed], after[~changed], 1e-9, 1e-9, equal_nan=True):
            return False
    return True
