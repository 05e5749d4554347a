"""A state that laps a racetrack, seen through spike counts (after Linderman et al., 2017).

For ten seeds, the recurrent switching LDS beside the plain one: nats per held-out frame, and the
share of each model's own simulated frames that lie on the track. Then the same scores on a worm's
brain activity, and the cost of an iteration. Pass a number for fewer seeds.
"""

import sys
import warnings

import numpy as np
from common import corpus, header, race, row
from scipy import special
from scipy.spatial import KDTree

import sonorant
from sonorant.models import SwitchingLDS

MODELS = [SwitchingLDS(4, 2, "poisson", transitions=own) for own in ("recurrent", "sticky")]
# The track is 2 long on its straights, and its bends have radius 1.
SPEED, NOISE, PULL, MOST_DISTANCE = 0.12, 0.015, 0.1, 0.5


def laps(rng, frames):
    """Regimes and positions. The regime follows from the last position, as in the model."""
    positions, regimes = [np.array([rng.uniform(-1, 1), 1.0])], [0]
    for _ in range(frames - 1):
        x, y = positions[-1]
        regime = (1 if x > 0 else 3) if abs(x) > 1 else (0 if y > 0 else 2)
        if regime % 2:
            center = np.array([np.sign(x), 0])
            turn = np.array([[np.cos(SPEED), np.sin(SPEED)], [-np.sin(SPEED), np.cos(SPEED)]])
            moved = center + turn @ (positions[-1] - center)
        else:
            moved = np.array([x + SPEED * np.sign(y), y + PULL * (np.sign(y) - y)])
        positions.append(moved + NOISE * rng.normal(size=2))
        regimes.append(regime)
    return np.array(regimes), np.array(positions)


def spikes(seed, frames=1500, neurons=30):
    rng = np.random.default_rng(seed)
    loadings = 0.5 * rng.normal(size=(2, neurons))
    paths = [laps(rng, frames)[1] for _ in range(2)]
    return paths, loadings, [rng.poisson(np.exp(1 + own @ loadings)).astype(float) for own in paths]


def on_track(fit, track, loadings):
    """Positions are read from the simulated counts, with the true loadings."""
    counts = fit.simulate(4).reshape(-1, loadings.shape[1])
    weights, logs = counts + 0.5, np.log(counts + 0.5) - 1
    gram = np.einsum("tp,ip,jp->tij", weights, loadings, loadings)
    positions = np.linalg.solve(gram, ((weights * logs) @ loadings.T)[..., None])[..., 0]
    return float((KDTree(track).query(positions)[0] < MOST_DISTANCE).mean())


def particle_filter(parameters, counts, rng, particles=20_000):
    """A bootstrap estimate of the recurrent model's log-likelihood."""
    p, total = parameters, 0
    roots = np.linalg.cholesky(p["dynamics_covariance"])
    regimes = rng.choice(len(roots), particles, p=p["initial"])
    states = rng.multivariate_normal(p["start_mean"], p["start_covariance"], particles)
    for own in counts:
        logs = states @ p["emission"].T + p["emission_bias"]
        scores = logs @ own - np.exp(logs).sum(1) - special.gammaln(own + 1).sum()
        total += special.logsumexp(scores) - np.log(particles)
        kept = rng.choice(particles, particles, p=special.softmax(scores))
        regimes, states = regimes[kept], states[kept, :, None]
        odds = np.log(p["transition"])[regimes] + (p["transition_slopes"][regimes] @ states)[..., 0]
        regimes = (odds + rng.gumbel(size=odds.shape)).argmax(1)
        moved = p["dynamics"][regimes] @ states + roots[regimes] @ rng.normal(size=states.shape)
        states = moved[..., 0] + p["dynamics_bias"][regimes]
    return total


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    header("seed", "recurrent", "plain", "on the track", "plain")
    for seed in range(int(sys.argv[1]) if len(sys.argv) > 1 else 10):
        paths, loadings, (train, test) = spikes(seed)
        fits = [sonorant.fit(model, train) for model in MODELS]
        scores = [f"{fit.score(test).item() / len(test):.3f}" for fit in fits]
        row(seed, *scores, *(on_track(fit, paths[0], loadings) for fit in fits))
    header("the last fit's score of 300 frames", "three particle filters")
    rng, brief = np.random.default_rng(0), test[:300]
    estimates = [particle_filter(fits[0].parameters, brief, rng) for _ in range(3)]
    row(f"{fits[0].score(brief).item():.1f}", ", ".join(f"{own:.1f}" for own in estimates))

    worm = sonorant.load(corpus("series") / "worm.csv", columns=["pc1", "pc2", "pc3"])[0]
    train, test = np.split(worm, [3 * len(worm) // 4])
    models = [SwitchingLDS(4, 3, transitions=own) for own in ("recurrent", "sticky")]
    header("worm", "recurrent", "plain")
    row(
        "held out",
        *(f"{sonorant.fit(m, train).score(test).item() / len(test):.3f}" for m in models),
    )

    def iterations(model, count):
        settings = {"max_iterations": count, "tolerance": 0, "restarts": 1}
        return lambda: sonorant.fit(model, train, **settings).objective

    times = race(*(iterations(model, count) for model in models for count in (2, 202)))
    row("ms an iteration", (times[1] - times[0]) / 200, (times[3] - times[2]) / 200)
