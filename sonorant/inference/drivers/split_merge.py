"""A Metropolis-Hastings move that splits one state's frames or merges two states'.

Gibbs sweeps alone seldom change the number of states, since a new one has to be drawn from the
prior. Here two random frames choose the states, a few restricted sweeps shape the proposal, and the
parameters are integrated out (Jain & Neal, 2004).
"""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, PRNGKeyArray

from sonorant.distributions.hidden_chain import HiddenChain
from sonorant.distributions.markov import MarkovChain
from sonorant.distributions.prior import AbstractPrior
from sonorant.distributions.process import Assignment
from sonorant.inference.model import Features
from sonorant.inference.problem import Problem
from sonorant.kernels.rescue import WITHOUT_RESCUE

_SWEEPS = 5


def can_split(problem: Problem, features: Features) -> bool:
    """Whether it is a nonparametric Markov chain whose parameters can all be integrated out."""
    structure, batch = problem.program.structure, problem.batch
    if not structure.truncated or structure.gradient_sites or problem.pinned or batch.gaps:
        return False
    process = problem.process(features)
    return type(process) is HiddenChain and type(process.chain) is MarkovChain


def split_or_merge(
    problem: Problem, priors: dict[str, AbstractPrior], current: Assignment, key: PRNGKeyArray
) -> Assignment:
    """One step that leaves the posterior of the paths unchanged, under conjugate `priors`."""
    batch, states = problem.batch, current.states
    keys = jax.random.split(key, 1 + 2 * _SWEEPS)
    chances = jax.random.uniform(keys[0], (2 + states.size,))
    first, second = jax.lax.top_k(jnp.where(batch.valid.ravel(), chances[2:], -1), 2)[1]
    kept, other = states.ravel()[first], states.ravel()[second]
    splits = kept == other

    # The new state is an empty one that the prior favours. To undo a merge it must be the old one.
    rows = priors["transition"]
    favour = rows.features(rows.update(rows.no_statistics()).mean()).min(0)
    options = jnp.arange(len(favour))[None, None]
    taken = ((options == states[..., None]) & batch.valid[..., None]).any((0, 1))
    log_choices = jax.nn.log_softmax(jnp.where(taken.at[other].set(splits), -jnp.inf, favour))
    empty = (jnp.exp(log_choices).cumsum() > chances[0]).argmax().astype(states.dtype)
    other = jnp.where(splits, empty, other)

    members = jnp.asarray(batch.valid) & ((states == kept) | (states == other))
    places = jnp.arange(states.size).reshape(states.shape)
    frames = jnp.asarray(batch.values).reshape(states.size, -1)
    distances = [((frames - frames[anchor][None]) ** 2).sum(-1) for anchor in (first, second)]
    to_other = (places == second) | (distances[1] < distances[0]).reshape(states.shape)

    def proposal(way: tuple[Array, PRNGKeyArray]) -> tuple[Assignment, Array]:
        is_reverse, keys = way
        apart = splits != is_reverse
        allowed = (options == kept) & ~(apart & (places == second))[..., None]
        allowed |= (options == other) & (apart & (places != first))[..., None]
        allowed = jnp.where(members[..., None], allowed, options == states[..., None])
        start = Assignment(jnp.where(apart & to_other, other, kept), jnp.zeros_like(states))
        return _proposal(problem, priors, current, start, members, allowed, is_reverse, keys)

    # Compiling is most of the cost, so the move and its reverse share one body.
    ways = jnp.array([False, True]), keys[1:].reshape(2, _SWEEPS)
    ends, log_weights = jax.lax.map(proposal, ways)
    log_ratio = log_weights[0] - log_weights[1] - jnp.where(splits, 1, -1) * log_choices[other]
    possible = ~(splits & taken[other]) & batch.valid.ravel()[second]
    accepted = possible & (jnp.log(chances[1]) < log_ratio)
    return jax.tree.map(lambda both: jnp.where(accepted, both[0], both[1]), ends)


def _proposal(
    problem: Problem,
    priors: dict[str, AbstractPrior],
    current: Assignment,
    start: Assignment,
    members: Bool[Array, "rows frames"],
    allowed: Bool[Array, "rows frames states"],
    is_reverse: Bool[Array, ""],
    keys: PRNGKeyArray,
) -> tuple[Assignment, Array]:
    """New states for the `members`, and the log of their posterior over their chance of being
    proposed. The reverse move is made to end at the current states.

    Until then it must not look at the members' current states, or else it could not be reversed.
    """
    batch = problem.batch
    # With no gaps, the score is affine, so its gradient is the same at any features.
    anywhere = {name: own.no_statistics() - 1 for name, own in priors.items()}

    def placed(own: Assignment, free: Array) -> Assignment:
        states = jnp.where(free, own.states, current.states)
        if current.components is None or own.components is None:
            return Assignment(states)
        return Assignment(states, jnp.where(free, own.components, current.components))

    def sweep(before: Assignment, turn: tuple) -> tuple[Assignment, tuple]:
        statistics = problem.assigned_statistics(anywhere, before)
        evidence = [own.log_evidence(statistics[name]).sum() for name, own in priors.items()]
        features = {n: own.update(statistics[n]).expected_features() for n, own in priors.items()}
        process: Any = problem.process(features)
        scores = jnp.where(members[..., None], process.emission.scores(batch), 0)
        (path_key, rest_key), forced = jax.random.split(turn[0]), turn[1]
        # A draw that would need the rescue has no total, and so is refused in both directions.
        with WITHOUT_RESCUE(True):
            path, total = process.chain.draw(path_key, batch, jnp.where(allowed, scores, -jnp.inf))
        drawn = placed(process.emission.augment(rest_key, batch, path.states), members & ~forced)
        emitted = jnp.where(members, process.emission.assigned_scores(batch, drawn), 0)
        log_chance = emitted.astype(float).sum() + process.chain.score(batch, drawn) - total
        return drawn, (before, jnp.stack(evidence).sum(), log_chance)

    # The last sweep only weighs what the one before it drew.
    forced = is_reverse & (jnp.arange(_SWEEPS) == _SWEEPS - 2)
    _, (seen, evidence, log_chances) = jax.lax.scan(sweep, placed(start, members), (keys, forced))
    return jax.tree.map(lambda own: own[-1], seen), evidence[-1] - log_chances[-2]
