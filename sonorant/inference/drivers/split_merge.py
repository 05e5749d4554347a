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

_RESTRICTED_SWEEPS = 4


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
    anchor_key, empty_key, sweep_key, accept_key = jax.random.split(key, 4)
    chances = jnp.where(batch.valid.ravel(), jax.random.uniform(anchor_key, states.size), -1)
    first, second = jax.lax.top_k(chances, 2)[1]
    kept, other = states.ravel()[first], states.ravel()[second]
    splits = kept == other

    # The new state is an empty one that the prior favours. To undo a merge it must be the old one.
    rows = priors["transition"]
    favour = rows.features(rows.update(rows.no_statistics()).mean()).min(0)
    taken = jnp.zeros(len(favour), bool).at[states].max(batch.valid).at[other].set(splits)
    log_choices = jax.nn.log_softmax(jnp.where(taken, -jnp.inf, favour))
    other = jnp.where(splits, jax.random.categorical(empty_key, log_choices), other)
    other = other.astype(states.dtype)

    members = batch.valid & ((states == kept) | (states == other))
    places = jnp.arange(states.size).reshape(states.shape)
    frames = jnp.asarray(batch.values).reshape(states.size, -1)
    nearer = [((frames - frames[anchor][None]) ** 2).sum(-1) for anchor in (first, second)]
    to_other = (places == second) | (nearer[1] < nearer[0]).reshape(states.shape)

    def proposal(inputs: tuple[Array, PRNGKeyArray]) -> tuple[Assignment, Array, Array]:
        apart, key = inputs
        options = jnp.arange(len(favour))[None, None]
        allowed = (options == kept) & ~(apart & (places == second))[..., None]
        allowed |= (options == other) & (apart & (places != first))[..., None]
        allowed = jnp.where(members[..., None], allowed, options == states[..., None])
        start = Assignment(jnp.where(apart & to_other, other, kept), jnp.zeros_like(states))
        return _proposal(problem, priors, current, start, members, allowed, key)

    # The first is the move, and the second its reverse.
    ways = jnp.stack([splits, ~splits]), jax.random.split(sweep_key)
    drawn, log_drawn, log_current = jax.lax.map(proposal, ways)
    proposed = jax.tree.map(lambda own: own[0], drawn)
    both = jax.tree.map(lambda *own: jnp.stack(own), proposed, current)
    new, old = jax.lax.map(lambda own: _log_evidence(problem, priors, own), both)
    log_ratio = new - old + log_current[1] - log_drawn[0]
    log_ratio -= jnp.where(splits, 1, -1) * log_choices[other]
    possible = ~taken.all() & batch.valid.ravel()[second]
    accepted = possible & (jnp.log(jax.random.uniform(accept_key)) < log_ratio)
    return jax.tree.map(lambda *own: jnp.where(accepted, *own), proposed, current)


def _statistics(problem: Problem, assignment: Assignment) -> Features:
    return problem.assigned_statistics(problem.prior_mean(), assignment)


def _log_evidence(problem: Problem, priors: dict[str, AbstractPrior], own: Assignment) -> Array:
    statistics = _statistics(problem, own)
    return jnp.stack([priors[name].log_evidence(statistics[name]).sum() for name in priors]).sum()


def _proposal(
    problem: Problem,
    priors: dict[str, AbstractPrior],
    current: Assignment,
    start: Assignment,
    members: Bool[Array, "rows frames"],
    allowed: Bool[Array, "rows frames states"],
    key: PRNGKeyArray,
) -> tuple[Assignment, Array, Array]:
    """New states for the `members`, and the log probabilities of those and of the current ones.

    It must not look at the members' current states, or else it could not be reversed.
    """
    batch = problem.batch

    def placed(own: Assignment) -> Assignment:
        states = jnp.where(members, own.states, current.states)
        if current.components is None or own.components is None:
            return Assignment(states)
        return Assignment(states, jnp.where(members, own.components, current.components))

    def sweep(before: Assignment, key: PRNGKeyArray) -> tuple[Assignment, Array]:
        statistics, (path_key, rest_key) = _statistics(problem, before), jax.random.split(key)
        features = {name: own.mean_field(statistics[name])[0] for name, own in priors.items()}
        process: Any = problem.process(features)
        scores = jnp.where(members[..., None], process.emission.scores(batch), 0)
        path, total = process.chain.draw(path_key, batch, jnp.where(allowed, scores, -jnp.inf))
        drawn = placed(process.emission.augment(rest_key, batch, path.states))

        def log_chance(own: Assignment) -> Array:
            emitted = jnp.where(members, process.emission.assigned_scores(batch, own), 0)
            return emitted.astype(float).sum() + process.chain.score(batch, own) - total

        return drawn, jnp.stack([log_chance(drawn), log_chance(current)])

    drawn, chances = jax.lax.scan(sweep, placed(start), jax.random.split(key, _RESTRICTED_SWEEPS))
    return drawn, chances[-1, 0], chances[-1, 1]
