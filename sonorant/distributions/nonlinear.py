"""A switching LDS whose state is not Gaussian even given the regimes: it is read through counts,
or it steers the moves, or both.

Those terms are replaced by the quadratics that fit them where the state is believed to lie. Mean
field repeats that to a fixed point, and Gibbs sweeps accept or reject what it proposes.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, PRNGKeyArray

from sonorant.data.batch import Batch
from sonorant.distributions.chain import AbstractChain
from sonorant.distributions.count_readout import READOUT_WEIGHTS, CountReadout
from sonorant.distributions.dynamics import Belief, expected_evidence, informative
from sonorant.distributions.emissions import States
from sonorant.distributions.process import Assignment, mask_of, with_statistics
from sonorant.distributions.readout import Latent
from sonorant.distributions.recurrence import MOVE_WEIGHTS, Pairs, RecurrentChain
from sonorant.distributions.switching import SwitchingProcess
from sonorant.kernels.kalman.switching import Quadratic, switching_filter
from sonorant.kernels.ragged import FrameMask

_NEWTON_STEPS = 5
# A proposal's errors add up over its frames, so the path is proposed in stretches of this many.
_FRAMES_PER_PROPOSAL = 16


def _added(first: Quadratic, second: Quadratic | None) -> Quadratic:
    return first if second is None else jax.tree.map(jnp.add, first, second)


class NonlinearProcess(SwitchingProcess):
    def _chain_given(self, belief: Belief, mask: FrameMask) -> AbstractChain:
        if isinstance(self.chain, RecurrentChain):
            return self.chain.given(belief, mask.linked)
        return self.chain

    def _evidence(self, batch: Batch, belief: Belief) -> Quadratic:
        if isinstance(self.emission, CountReadout):
            return self.emission.evidence_near(jnp.asarray(batch.values), belief)
        return self.emission.evidence(batch)

    def _steering(self, belief: Belief, pairs: Pairs | None) -> Quadratic | None:
        if isinstance(self.chain, RecurrentChain) and pairs is not None:
            return self.chain.evidence_near(belief, pairs)
        return None

    def _regimes(self, batch: Batch, belief: Belief) -> tuple[Array, Array, Pairs | None]:
        """What q(regimes) adds to the bound apart from the state, its marginals, and any pairs."""
        mask, scores = informative(batch), lax.stop_gradient(self._scores(batch, belief))
        if not isinstance(self.chain, RecurrentChain):
            total, marginals = self.chain.infer(batch, scores)
            return total - (marginals * scores).sum(), marginals, None
        chain = lax.stop_gradient(self.chain.given(belief, mask.linked))
        total, (counts, marginals) = jax.value_and_grad(
            lambda chain, scores: chain.total(batch, scores), (0, 1)
        )(chain, scores)
        pairs = counts.log_transition * mask.linked[..., None, None]
        total -= (marginals * scores).sum() + (pairs * chain.log_transition).sum()
        total = with_statistics(total, (counts.log_initial, self.chain.log_initial))
        if self.chain.tilt is not None:
            total = with_statistics(total, (counts.tilt, self.chain.tilt))
        return total, marginals, pairs

    def _refitted(
        self, batch: Batch, mask: FrameMask, marginals: Array, pairs: Pairs | None, belief: Belief
    ) -> tuple[Array, Belief]:
        """One Newton step for q(state), and what it adds to the bound."""

        def fitted(belief: Belief) -> Quadratic:
            return _added(self._evidence(batch, belief), self._steering(belief, pairs))

        old = lax.stop_gradient(fitted(belief))
        value, belief = self.dynamics.infer(mask, marginals, old)
        gains = expected_evidence(fitted(belief), belief) - expected_evidence(old, belief)
        return value.sum() + (marginals * gains * mask.valid[..., None]).sum(), belief

    def bound(self, batch: Batch, memory: Belief | None) -> tuple[Array, Belief | None]:
        if memory is None:
            return super().bound(batch, memory)
        total, marginals, pairs = self._regimes(batch, memory)
        value, belief = self._refitted(batch, informative(batch), marginals, pairs, memory)
        return total + value, belief

    def _filter(self, batch: Batch) -> tuple[Array, Array]:
        readout, values = self.emission, jnp.asarray(batch.values)
        if not isinstance(readout, CountReadout):
            return super()._filter(batch)

        def near(frame: Array, means: Array, covariances: Array) -> Quadratic:
            return readout.evidence_near(
                values[:, frame], {"latent": means, "covariances": covariances}
            )

        allowed = self.chain.constrained(batch, jnp.zeros((*batch.starts.shape, self.num_states)))
        flat = jnp.zeros((1, 1, 1, *(self.state_dim,) * 2), values.dtype)
        known = Quadratic(allowed.astype(values.dtype), flat[..., 0], flat)
        regimes = self.dynamics.regimes(values.dtype)
        return switching_filter(self.chain.moves, regimes, known, informative(batch).linked, near)

    def _approached(
        self, batch: Batch, mask: FrameMask, marginals: Array, pairs: Pairs | None
    ) -> Belief:
        """q(state) by Newton's method from zero, so that it depends on no earlier path."""
        origin = jnp.zeros((*batch.starts.shape, self.state_dim), batch.values.dtype)
        spread = jnp.zeros((*origin.shape, self.state_dim), origin.dtype)
        return lax.fori_loop(
            0,
            _NEWTON_STEPS,
            lambda _, belief: self._refitted(batch, mask, marginals, pairs, belief)[1],
            {"latent": origin, "covariances": spread, "cross": spread},
        )

    def _belief_given(self, batch: Batch, marginals: Array) -> Belief:
        return self._approached(batch, informative(batch), marginals, None)

    def latent(self, batch: Batch) -> Belief:
        belief = self._settle(batch)
        _, marginals, pairs = self._regimes(batch, belief)
        return self._refitted(batch, mask_of(batch), marginals, pairs, belief)[1]

    def _draw_latent(
        self, key: PRNGKeyArray, batch: Batch, states: States, memory: Belief
    ) -> tuple[States, Latent, Array]:
        """Between frames that are held, each stretch is proposed and accepted by itself.

        The log-likelihood to monitor is that given the path.
        """
        held_key, path_key, accept_key, rest_key = jax.random.split(key, 4)
        mask, weights = informative(batch), jax.nn.one_hot(states, self.num_states)
        chain, pairs = self.chain, None
        if isinstance(chain, RecurrentChain):
            pairs = chain.pairs_of(states, mask.linked)
        near = self._approached(batch, mask, weights, pairs)
        fitted = _added(self._evidence(batch, near), self._steering(near, pairs))

        def misfit(latent: Latent) -> Array:
            path = {"latent": latent}
            exact = _added(self._evidence(batch, path), self._steering(path, pairs))
            errors = expected_evidence(exact, path) - expected_evidence(fitted, path)
            return jnp.where(mask.valid, (weights * errors).sum(-1), 0)

        (rows, frames), current = states.shape, memory["latent"].astype(batch.values.dtype)
        clock = jnp.arange(frames) + jax.random.randint(held_key, (), 0, _FRAMES_PER_PROPOSAL)
        stretch, held = jnp.divmod(clock, _FRAMES_PER_PROPOSAL)
        held = mask.valid & (held == 0)[None]
        proposed = self.dynamics.draw_between(path_key, mask, weights, fitted, current, held)
        count = frames // _FRAMES_PER_PROPOSAL + 2
        gains = jax.ops.segment_sum((misfit(proposed) - misfit(current)).T, stretch, count, True)
        accepted = jnp.log(jax.random.uniform(accept_key, (count, rows))) < gains
        latent = jnp.where(accepted[stretch].T[..., None], proposed, current)
        if batch.gaps is not None:
            states, latent = self._run_on(rest_key, batch, states, latent, mask.valid)
        path = {"latent": latent}
        scores = weights * expected_evidence(self._evidence(batch, path), path)
        return states, latent, jnp.where(mask.valid[..., None], scores, 0).sum()

    def scores_by_cell(self, batch: Batch, assignment: Assignment) -> dict[str, Array]:
        mask, path, scores = informative(batch), assignment.memory, {}
        if isinstance(self.emission, CountReadout):
            terms = self.emission.terms(jnp.asarray(batch.values), path)
            scores[READOUT_WEIGHTS] = jnp.where(mask.valid[..., None], terms, 0).sum((0, 1))
        if isinstance(self.chain, RecurrentChain):
            scores[MOVE_WEIGHTS] = self.chain.by_origin(path, assignment.states, mask.linked)
        return scores

    def _run_on(
        self, key: PRNGKeyArray, batch: Batch, states: States, latent: Latent, keep: Array
    ) -> tuple[States, Latent]:
        choose = self.chain.next_state if isinstance(self.chain, RecurrentChain) else None
        return self.dynamics.run_on(key, batch, states, latent, keep, choose)
