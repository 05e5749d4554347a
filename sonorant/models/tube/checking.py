"""The methods `nuts` and `guide`: the whole program on a few frames, from the staged fit.

Each frame is fitted alone and nothing is integrated out, so this is a check on the staged fit's
approximations. The sampler works in coordinates that the curvature at the start makes round.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, PRNGKeyArray
from numpyro import handlers
from numpyro.infer import autoguide, util

from sonorant.inference.drivers import convergence
from sonorant.inference.part import Part, check_count
from sonorant.models.tube import background, comb, program, spectrum
from sonorant.models.tube.program import Frames
from sonorant.models.tube.result import OPEN_QUOTIENT_SCALE, Analysis
from sonorant.models.tube.spectrum import DELAY, GAIN
from sonorant.models.tube.stages import harmonic_count
from sonorant.models.tube.timeline import Timeline, take
from sonorant.runtime.notices import notify

QUANTITIES = ("f0", "f1", "f2", "f3", "open_quotient")


class _Target(NamedTuple):
    """One frame's posterior, over x such that the unconstrained sites are `centre + root x`."""

    frames: Frames
    limits: Array
    sites: dict[str, Array]
    centre: Array
    root: Array

    def _call(self, function: Any, x: Array, **options: Any) -> Any:
        point = ravel_pytree(self.sites)[1](self.centre + self.root @ x)
        arguments = self.frames, *self.limits, self.sites["phases"].shape[1]
        return function(program.tube, arguments, {}, point, **options)

    def potential(self, x: Array) -> Array:
        return self._call(util.potential_energy, x)

    def record(self, x: Array, key: PRNGKeyArray) -> dict[str, Array]:
        """What is kept of a draw, beside one from the prior."""
        arguments = *self.limits, self.sites["phases"].shape[1]
        unobserved = self.frames._replace(samples=None)

        def simulate(key: PRNGKeyArray, values: dict[str, Array]) -> tuple[Array, Any]:
            story = handlers.substitute(handlers.seed(program.tube, key), values)
            sites = handlers.trace(story).get_trace(unobserved, *arguments)
            f0, formants, source = (sites[n]["value"] for n in ("f0", "formants", "parameters"))
            quotient = OPEN_QUOTIENT_SCALE / jnp.exp(source[:, spectrum.GLOTTAL_FREQUENCY])
            return jnp.r_[f0, formants[0, :3], quotient], sites["samples"]

        first, second = jax.random.split(key)
        quantities, samples = simulate(first, self._call(util.constrain_fn, x))
        prior, prior_samples = simulate(second, {})
        return {
            "quantities": quantities,
            "log_likelihood": samples["fn"].log_prob(self.frames.samples)[0],
            "replica": samples["value"][0],
            "prior": prior,
            "prior_replica": prior_samples["value"][0],
        }


@jax.jit
def _rounded(target: _Target) -> _Target:
    """Newton's method with a line search, which leaves the curvature at the mode in `root`."""
    origin = jnp.zeros_like(target.centre)

    def step(_: int, target: _Target) -> _Target:
        gradient, hessian_times = jax.linearize(jax.grad(target.potential), origin)
        values, vectors = jnp.linalg.eigh(jax.vmap(hessian_times)(jnp.eye(len(origin))))
        root = vectors / jnp.sqrt(abs(values).clip(0.25))[None]
        moves = -jnp.outer(jnp.r_[0, 0.5 ** jnp.arange(9)], root @ (root.T @ gradient))
        move = moves[jnp.nanargmin(jax.vmap(target.potential)(moves))]
        return target._replace(centre=target.centre + target.root @ move, root=target.root @ root)

    return jax.lax.fori_loop(0, 12, step, target)


class _Sampler(Part):
    name: ClassVar[str] = "nuts"
    chains: int = 2
    warmup: int = 150
    draws: int = 250

    def run(self, key: PRNGKeyArray, target: _Target) -> tuple[Array, Array]:
        kernel = numpyro.infer.NUTS(
            potential_fn=target.potential, step_size=0.1, adapt_mass_matrix=False, max_tree_depth=7
        )

        def advance(state: Any, _: None) -> tuple[Any, tuple[Array, Array]]:
            state = kernel.sample(state, (), {})
            return state, (state.z, state.diverging)

        def chain(key: PRNGKeyArray) -> tuple[Array, Array]:
            state = kernel.init(key, self.warmup, jnp.zeros_like(target.centre), (), {})
            values, diverged = jax.lax.scan(advance, state, length=self.warmup + self.draws)[1]
            return values[self.warmup :], diverged[self.warmup :]

        return jax.lax.map(chain, jax.random.split(key, self.chains))


class _Guide(Part):
    name: ClassVar[str] = "guide"
    max_iterations: int = 2000
    draws: int = 500

    def run(self, key: PRNGKeyArray, target: _Target) -> tuple[Array, Array]:
        import optax

        def rounded() -> None:
            flat = dist.ImproperUniform(dist.constraints.real, (), target.centre.shape)
            x = jnp.asarray(numpyro.sample("x", flat))
            with numpyro.handlers.block():
                energy = target.potential(x)
            numpyro.factor("density", -energy)

        start = numpyro.infer.init_to_value(values={"x": jnp.zeros_like(target.centre)})
        guide = autoguide.AutoNormal(rounded, init_loc_fn=start, init_scale=0.3)
        rate = optax.cosine_decay_schedule(0.02, self.max_iterations)
        trainer = numpyro.infer.SVI(rounded, guide, optax.adam(rate), numpyro.infer.Trace_ELBO())
        first, second = jax.random.split(key)
        state = trainer.init(first)
        state = jax.lax.scan(
            lambda s, _: trainer.stable_update(s), state, length=self.max_iterations
        )[0]
        draws = guide.sample_posterior(
            second, trainer.get_params(state), sample_shape=(self.draws,)
        )
        return draws["x"][None], jnp.zeros((1, self.draws), bool)


METHODS: dict[str, Any] = {method.name: method for method in (_Sampler, _Guide)}


@partial(jax.jit, static_argnums=0)
def _run(method: Any, key: PRNGKeyArray, target: _Target) -> dict[str, Array]:
    points, diverging = method.run(key, target)
    keys = jax.random.split(jax.random.fold_in(key, 0), diverging.shape)
    records = jax.lax.map(
        lambda chain: jax.lax.map(lambda draw: target.record(*draw), chain), (points, keys)
    )
    return records | {"diverging": diverging}


@dataclass(frozen=True, eq=False)
class Check:
    """Records of (chains, draws, frames), beside the staged fit that they check."""

    analysis: Analysis
    frames: np.ndarray
    records: dict[str, np.ndarray]

    @property
    def draws(self) -> dict[str, np.ndarray]:
        """Each of `QUANTITIES`."""
        return {name: self.records["quantities"][..., n] for n, name in enumerate(QUANTITIES)}

    @property
    def divergences(self) -> int:
        return int(self.records["diverging"].sum())

    def table(self) -> Any:
        """A row per frame and quantity, with both 90% intervals and the share of draws covered."""
        import pandas as pd

        parts = []
        for name, draws in self.draws.items():
            staged = {
                f"staged{end}": self.analysis[name + end][self.frames]
                for end in ("", "_low", "_high")
            }
            low, median, high = np.quantile(draws, [0.05, 0.5, 0.95], (0, 1))
            inside = ((staged["staged_low"] <= draws) & (draws <= staged["staged_high"])).mean(
                (0, 1)
            )
            sampled = {"median": median, "low": low, "high": high}
            sampled["covered"] = np.where(np.isnan(staged["staged"]), np.nan, inside)
            parts.append(
                pd.DataFrame(
                    {"time": self.analysis.time[self.frames], "quantity": name, **staged, **sampled}
                )
            )
        return pd.concat(parts, ignore_index=True)

    @property
    def r_hat(self) -> float:
        """The largest rank-normalised R-hat, which one chain does not have."""
        quantities = np.concatenate([d.reshape(*d.shape[:2], -1) for d in self.draws.values()], -1)
        return convergence.r_hat(quantities) or np.nan


def frames_of(analysis: Analysis, frames: np.ndarray) -> Frames:
    """Frames of an analysed recording, as the program observes them."""
    timeline = Timeline([analysis.recording], comb.RATE)
    samples = timeline.at_rate(spectrum.RATE).windows(
        frames + timeline.spans[0].start, program.FRAME_SIZE
    )
    polarity = jnp.asarray(float(analysis.full_shape().polarity))
    return Frames(analysis.time[frames], samples, analysis.voiced[frames], polarity)  # type: ignore[arg-type]


def _start(analysis: Analysis, frame: int, limits: np.ndarray, count: int) -> dict[str, np.ndarray]:
    """The staged fit of one frame, as unconstrained values of the program's sites."""
    shape, pitch, row = analysis.full_shape(), analysis.pitch, analysis.voiced[:frame].sum()
    values, f0 = shape.mean[row : row + 1].copy(), pitch.f0[frame : frame + 1]
    values[:, DELAY] = spectrum.wrap(values[:, DELAY])  # type: ignore[arg-type]
    ideal = spectrum.voice(values, f0, spectrum.harmonic_orders(1, count))  # type: ignore[arg-type]
    measured = shape.polarity * shape.amplitudes[row, :count] + 1e-12
    clear = (abs(measured) ** 2 > 4 * shape.noise[row, :count]) & (
        f0 * np.arange(1, count + 1) < shape.channel.band[1]
    )
    place = np.clip(np.log(f0 / limits[0]) / np.log(limits[1] / limits[0]), 1e-3, 1 - 1e-3)
    turn = values[:, DELAY] / (4 * np.pi) + 0.5
    levels = np.log(shape.powers[row : row + 1] + 1e-8) / 2
    noise = np.interp(program.KNOTS, background.FREQUENCIES, shape.channel.noise)
    return {
        "pitch_steps": np.log(place / (1 - place))[None],
        "chirp": pitch.chirp[frame : frame + 1],
        "swell": pitch.swell[frame : frame + 1],
        "shape_steps": spectrum.whiten(values)[:, :GAIN],
        "level_steps": (levels - program.LEVEL_MEAN) / program.LEVEL_SD,
        "delay": np.log(turn / (1 - turn)),
        "log_magnitudes": np.where(clear, np.log(abs(measured)), ideal.magnitude),
        "phases": ideal.phase + clear * spectrum.wrap(np.angle(measured) - ideal.phase),
        "log_background": np.log(noise + 1e-6),
    }


def check(analysis: Analysis, method: Any, most: int, limits: np.ndarray, seed: int) -> Check:
    """Run `method` on at most `most` frames, spread over those that are well inside a vowel."""
    for name, value in vars(method).items():
        check_count(name, value, least=4 if name == "draws" else 1)
    inner = np.flatnonzero(np.convolve(analysis.voiced, np.ones(5))[2:-2] == 5)
    if not len(inner):
        raise ValueError(f"{analysis.recording}: has no 50 ms of voice for {method.name} to fit")
    frames = np.unique(inner[((np.arange(most) + 0.5) * len(inner) / most).astype(int)])
    count = harmonic_count(analysis.f0[frames].min())
    observed, results = frames_of(analysis, frames), []
    starts = [_start(analysis, frame, limits, count) for frame in frames]
    with jax.enable_x64(True):
        for index, start in enumerate(starts):
            sites = {name: jnp.asarray(value, float) for name, value in start.items()}
            centre = ravel_pytree(sites)[0]
            one = take(observed._replace(polarity=None), slice(index, index + 1))
            one = one._replace(polarity=observed.polarity)
            target = _rounded(
                _Target(one, jnp.asarray(limits), sites, centre, jnp.eye(len(centre)))
            )
            key = jax.random.fold_in(jax.random.key(seed), index)
            results.append(jax.device_get(_run(method, key, target)))
    records = jax.tree.map(lambda *each: np.stack(each, 2), *results)
    result = Check(analysis, frames, records | {"observed": np.asarray(observed.samples)})
    if method.name == "nuts" and (not result.r_hat <= convergence.MOST_R_HAT or result.divergences):
        notify(
            f"nuts did not converge on {analysis.recording}: R-hat is {result.r_hat:.2f}, with "
            f"{result.divergences} divergences. Use more warmup and draws."
        )
    return result
