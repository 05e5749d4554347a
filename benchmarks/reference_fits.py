"""Textbook fits by `em`, with default priors and with flat ones, beside the published maxima.

Times are warm seconds with four restarts. statsmodels is timed on the two models that it has, and
depmixS4 on its own if the path of `Rscript` is given.
"""

import subprocess
import sys
import warnings
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import statsmodels.api as sm
from common import corpus, header, race, row

import sonorant
from sonorant.distributions import HiddenMarkov
from sonorant.models import HMM, LDS

LAGS = 4
# Hamilton's likelihood depends on five regimes in a row, so each such history is a state.
HISTORIES = np.indices([2] * (LAGS + 1)).reshape(LAGS + 1, -1).T
FOLLOWS = (HISTORIES[:, None, :-1] == HISTORIES[None, :, 1:]).all(-1)
# Each prints the likelihood and the median seconds of four starts, of which the best is kept.
DEPMIX = """
suppressMessages(library(depmixS4))
set.seed(0)
quakes <- read.csv("quakes.csv")
speed <- read.csv("speed.csv", stringsAsFactors = TRUE)
choices <- function(...) depmix(
  list(rt ~ 1, corr ~ 1), speed, 2, family = list(gaussian(), multinomial("identity")),
  ntimes = c(168, 134, 137), ...
)
for (model in list(
  depmix(count ~ 1, quakes, 2, family = poisson()),
  depmix(count ~ 1, quakes, 3, family = poisson()),
  choices(), choices(transition = ~Pacc)
)) {
  four <- function() max(replicate(4, logLik(fit(model, verbose = FALSE))))
  capture.output(seconds <- replicate(3, system.time(best <<- four())[["elapsed"]]))
  cat("depmixS4:", best, "in", median(seconds), "s\\n")
}
"""


def hamilton(data):
    moves = numpyro.sample("moves", dist.Dirichlet(jnp.ones((2, 2))).to_event(1))
    means = numpyro.sample("means", dist.Normal(jnp.array([-1.0, 1]), 3).to_event(1))
    lags = numpyro.sample("lags", dist.Normal(0, 1).expand([LAGS]).to_event(1))
    scale = numpyro.sample("scale", dist.HalfNormal(3))
    shares = jnp.array([moves[1, 0], moves[0, 1]]) / (moves[1, 0] + moves[0, 1])
    initial = shares[HISTORIES[:, -1]] * moves[HISTORIES[:, 1:], HISTORIES[:, :-1]].prod(1)
    transition = FOLLOWS * moves[HISTORIES[:, 1], HISTORIES[:, 0]]
    centers = (data.inputs @ lags)[..., None] + means[HISTORIES] @ jnp.append(1, -lags)
    growth = dist.Normal(centers, scale)
    chain = HiddenMarkov(initial, transition, growth, data.num_frames, data.lengths)
    numpyro.sample("growth", chain, obs=data.values[..., 0])


def studies():
    folder = corpus("series")
    quakes, elk = folder / "quakes.csv", folder / "elk.csv"
    waiting, speed = pd.read_csv(folder / "geyser.csv").waiting, pd.read_csv(folder / "speed.csv")
    speed["series"] = np.repeat([0, 1, 2], [168, 134, 137])
    # depmixS4's covariate acts on the move out of its row.
    speed["pay"] = speed.groupby("series").Pacc.shift(fill_value=0)
    mixed = {"rt": "gaussian", "corr": "categorical"}
    yield "quakes, 2 states", HMM(2, "poisson"), quakes, -341.879
    yield "quakes, 3 states", HMM(3, "poisson"), quakes, -328.528
    yield "quakes, stationary", HMM(3, "poisson", "stationary"), quakes, -329.460
    for states, best in (2, -1092.40), (3, -1050.33), (4, -1037.76):
        yield f"geyser, {states} states", HMM(states), waiting.to_numpy(), best
    yield "speed", HMM(2, mixed), speed, -296.108
    yield "speed, with pay", HMM(2, mixed, transition_inputs="pay"), speed, -248.972
    steps = {"step": "gamma", "angle": "von-mises"}
    yield "elk", HMM(2, steps, transition_inputs="dist_water"), elk, -1887.446
    gnp = pd.read_csv(folder / "gnp.csv").gnp.to_numpy()
    past = np.column_stack([gnp[LAGS - lag : -lag] for lag in range(1, LAGS + 1)])
    yield "GNP, Hamilton's model", hamilton, sonorant.load(gnp[LAGS:], inputs=past), -181.263


def with_flat_priors(model, fit):
    """Priors so wide that the mode is the maximum of the likelihood."""
    wide, priors = 1e5, {}
    for name, values in fit.parameters.items():
        kind = name.rpartition(".")[2]
        if kind in ("initial", "transition", "probabilities"):
            priors[name] = dist.Dirichlet(np.ones(values.shape[-1]))
        elif kind in ("rates", "deviations") or name == "step.means":
            priors[name] = dist.HalfNormal(wide)
        elif kind == "covariances":
            priors[name.replace("cov", "v")] = dist.HalfNormal(wide)
        elif kind in ("means", "vectors", "transition_slopes"):
            priors[name] = dist.Normal(0, 300)
        elif kind == "zero_masses":
            priors[name] = dist.Beta(1, 1)
    return replace(model, priors=priors)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    header("data and model", "published", "default priors", "flat", "seconds")
    for title, model, data, best in studies():
        fit = flat = sonorant.fit(model, data, "em")
        [time] = race(lambda m=model, d=data: sonorant.fit(m, d, "em").objective, budget=0)
        if isinstance(model, HMM):
            flat = sonorant.fit(
                with_flat_priors(model, fit), data, "em", tolerance=1e-8, restarts=8
            )
        row(
            title, *(f"{v:.3f}" for v in (best, fit.score().sum(), flat.score().sum())), time / 1000
        )

    folder = corpus("series")
    if sys.argv[1:]:
        subprocess.run([sys.argv[1], "-"], input=DEPMIX, text=True, cwd=folder, check=True)
    gnp, flows = pd.read_csv(folder / "gnp.csv").gnp, pd.read_csv(folder / "nile.csv").volume
    level = LDS(1, priors={"dynamics": 1, "dynamics_bias": 0, "emission": 1, "emission_bias": 0})
    found = sonorant.fit(level, flows.to_numpy(), "em").parameters
    print("Nile's variances:", found["emission_variances"], found["dynamics_covariance"])
    times = race(
        lambda: sonorant.fit(level, flows.to_numpy(), "em").objective,
        lambda: sm.tsa.UnobservedComponents(flows, "llevel").fit(disp=0).llf,
        lambda: sm.tsa.MarkovAutoregression(gnp, 2, LAGS, switching_ar=False).fit().llf,
        budget=0,
    )
    print("Seconds for the Nile, statsmodels' Nile and its GNP:", np.round(times) / 1000)
    co2 = pd.read_csv(folder / "co2.csv").co2.to_numpy()
    forecast = sonorant.fit(LDS(4), co2[:-104]).forecast(co2[:-104], 104)[0].mean[:, 0]
    print("RMS error of LDS(4) on CO2:", np.sqrt(np.nanmean((forecast - co2[-104:]) ** 2)))
