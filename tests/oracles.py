"""Slow references that share no code with the package."""

import itertools
from types import SimpleNamespace

import numpy as np
from scipy.linalg import block_diag
from scipy.optimize import linear_sum_assignment
from scipy.special import logsumexp
from scipy.stats import multivariate_normal
from scipy.stats import t as student_t


def log(values):
    with np.errstate(divide="ignore"):
        return np.log(values)


def enumerate_paths(log_initial, log_transition, log_emission):
    """Every path and its log weight."""
    frames, states = log_emission.shape
    steps = np.broadcast_to(log_transition, (frames, states, states))
    paths = np.array(list(itertools.product(range(states), repeat=frames)))
    time = np.arange(frames)
    weights = log_initial[paths[:, 0]] + log_emission[time, paths].sum(1)
    return paths, weights + steps[time[1:], paths[:, :-1], paths[:, 1:]].sum(1)


def enumerate_posterior(log_initial, log_transition, log_emission):
    """Log-likelihood, marginals and transition counts."""
    paths, weights = enumerate_paths(log_initial, log_transition, log_emission)
    total = logsumexp(weights)
    mass, visits = np.exp(weights - total), np.eye(log_emission.shape[1])[paths]
    counts = np.einsum("p,pti,ptj->ij", mass, visits[:, :-1], visits[:, 1:])
    return total, np.einsum("p,ptk->tk", mass, visits), counts


def forward_backward(log_initial, log_transition, log_emission):
    """The same three results for sequences too long to enumerate."""
    forward, backward = [log_initial + log_emission[0]], [np.zeros_like(log_initial)]
    for early, late in zip(log_emission[1:], log_emission[:0:-1], strict=True):
        forward.append(np.logaddexp.reduce(forward[-1][:, None] + log_transition, 0) + early)
        backward.append(np.logaddexp.reduce(log_transition + late + backward[-1], 1))
    forward, backward = np.array(forward), np.array(backward[::-1])
    total = logsumexp(forward[-1])
    pairs = forward[:-1, :, None] + log_transition + (log_emission + backward)[1:, None]
    return total, np.exp(forward + backward - total), np.exp(pairs - total).sum(0)


def base_data():
    """Three well-separated states in blocks of 25 frames, and their labels."""
    labels = np.arange(300) // 25 % 3
    return BASE_MEANS[labels] + np.random.default_rng(0).normal(size=(300, 2)), labels


BASE_MEANS = np.array([[-4.0, 0], [0, 4], [4, 0]])
BASE_EMISSION = {"means": BASE_MEANS, "covariances": np.tile(np.eye(2), (3, 1, 1))}
BASE_TRANSITION = 0.02 + 0.94 * np.eye(3)
LEFT_TO_RIGHT = np.array([[0.9, 0.1, 0], [0, 0.9, 0.1], [0, 0, 1]])


def dense_kalman(system, observations):
    """Log-likelihood, and the mean and covariance of all states, from the joint Gaussian."""
    frames, observed = observations.shape
    size = len(system.initial_mean)

    def each(part, *shape):
        return np.broadcast_to(0.0 if part is None else np.asarray(part, float), (frames, *shape))

    dynamics, steps = each(system.dynamics, size, size), np.eye(frames * size)
    for t in range(1, frames):
        steps[t * size : (t + 1) * size, (t - 1) * size : t * size] = -dynamics[t]
    spread = np.linalg.inv(steps)
    noise = block_diag(system.initial_cov, *each(system.dynamics_cov, size, size)[1:])
    mean = spread @ np.r_[system.initial_mean, each(system.dynamics_bias, size)[1:].ravel()]
    covariance = spread @ noise @ spread.T
    seen = ~np.isnan(observations).ravel()
    if not seen.any():
        return 0.0, mean.reshape(frames, size), covariance.reshape(frames, size, frames, size)
    emission = block_diag(*each(system.emission, observed, size))[seen]
    error = (observations - each(system.emission_bias, observed)).ravel()[seen] - emission @ mean
    sensor = block_diag(*each(system.emission_cov, observed, observed))[np.ix_(seen, seen)]
    marginal = emission @ covariance @ emission.T + sensor
    gain = np.linalg.solve(marginal, emission @ covariance).T
    return (
        multivariate_normal.logpdf(error, cov=marginal),
        (mean + gain @ error).reshape(frames, size),
        (covariance - gain @ emission @ covariance).reshape(frames, size, frames, size),
    )


def rotations(seed):
    """400 frames of a state that turns at one of two speeds, read by four channels."""
    rng, regimes = np.random.default_rng(seed), np.arange(400) // 50 % 2
    noise, states = 0.2 * rng.normal(size=(400, 2)), [np.array([1.0, 0])]
    for regime, kick in zip(regimes[1:], noise[1:], strict=True):
        cosine, sine = np.cos([0.15, -0.6][regime]), np.sin([0.15, -0.6][regime])
        states.append(0.97 * np.array([[cosine, -sine], [sine, cosine]]) @ states[-1] + kick)
    return states @ np.array([[1, 0, 1, 1], [0, 1, 1, -1]]) + 0.1 * rng.normal(
        size=(400, 4)
    ), regimes


def accuracy(found, truth):
    """The share of frames labelled correctly under the best one-to-one matching."""
    found, truth = np.hstack(found), np.hstack(truth)
    overlap = np.zeros((found.max() + 1, truth.max() + 1))
    np.add.at(overlap, (found, truth), 1)
    return overlap[linear_sum_assignment(overlap, maximize=True)].sum() / len(truth)


def _gaussian(frame, mean, covariance):
    seen = ~np.isnan(frame)
    if not seen.any():
        return 0.0
    return multivariate_normal.logpdf(frame[seen], mean[seen], covariance[np.ix_(seen, seen)])


def _state_score(parameters, state, frames, t):
    own = {name: values[state] for name, values in parameters.items()}
    if "probabilities" in own:
        return 0.0 if np.isnan(frames[t, 0]) else log(own["probabilities"][int(frames[t, 0])])
    if "locations" in own:
        shape = own["degrees_of_freedom"], own["locations"], own["scales"]
        return np.nansum(student_t.logpdf(frames[t], *shape))
    if "coefficients" in own:
        mean = own["biases"] + own["coefficients"] @ frames[t - 1]
        return _gaussian(frames[t], mean, own["covariances"])
    size = frames.shape[1]
    covariances = own.get("covariances", own.get("variances", np.ones(1))[..., None] * np.eye(size))
    parts = zip(own["means"].reshape(-1, size), covariances.reshape(-1, size, size), strict=True)
    return logsumexp([_gaussian(frames[t], *part) for part in parts], b=own.get("weights"))


def linear_score(parameters, path, frames):
    def along(name, own_axes):
        values = parameters[name]
        return values[path] if values.ndim > own_axes else values

    size = parameters["emission"].shape[-1]
    static = {
        "start_mean": np.zeros(size),
        "dynamics_bias": np.zeros(size),
        "dynamics": np.zeros((size, size)),
    }
    parameters = (
        static
        | dict.fromkeys(["start_covariance", "dynamics_covariance"], np.eye(size))
        | parameters
    )
    if "emission_variances" in parameters:
        parameters["emission_covariance"] = parameters["emission_variances"][..., None] * np.eye(
            frames.shape[1]
        )
    system = SimpleNamespace(
        initial_mean=parameters["start_mean"],
        initial_cov=parameters["start_covariance"],
        dynamics=along("dynamics", 2),
        dynamics_bias=along("dynamics_bias", 1),
        dynamics_cov=along("dynamics_covariance", 2),
        emission=along("emission", 2),
        emission_bias=along("emission_bias", 1),
        emission_cov=along("emission_covariance", 2),
    )
    return dense_kalman(system, frames)[0]


def given(parameters, vector):
    """A model's parameters for the group with this vector."""
    rest = {name: values for name, values in parameters.items() if name != "loadings"}
    mean = "means" if "means" in rest else "emission_bias"
    return rest | {mean: parameters[mean] + parameters["loadings"] @ vector}


def _as_chain(parameters):
    """A lattice or a mixture of factor analysers, under an HMM's names."""
    if "offsets" in parameters:
        means = parameters["center"] + parameters["offsets"].T
        chain = {name: parameters[name] for name in ("initial", "transition")}
        return chain | {
            "means": means,
            "covariances": np.stack([parameters["covariance"]] * len(means)),
        }
    if "emission" in parameters and "weights" in parameters:
        weights = parameters["weights"]
        return parameters | {"initial": weights, "transition": np.stack([weights] * len(weights))}
    return parameters


def _visits_score(parameters, path):
    """With explicit durations. The last visit may go on beyond the path."""
    visits = [(state, len(list(run))) for state, run in itertools.groupby(path)]
    total = log(parameters["initial"][path[0]])
    for (state, length), following in zip(visits, [*visits[1:], None], strict=True):
        chances = parameters["durations"][state]
        spans, rest = divmod(length - 1, len(chances) - 1)
        ending = (
            chances[rest] * parameters["transition"][state, following[0]]
            if following
            else chances[rest:].sum()
        )
        total += log(chances[-1] ** spans * ending)
    return total


def model_log_likelihood(parameters, frames, opening=None):
    """Any model's likelihood from its named parameters, summed over every path.

    `opening` is the mean and variances of an autoregression's first frame.
    """
    if "loadings" in parameters:
        vectors, shares = np.polynomial.hermite_e.hermegauss(60)
        each = [model_log_likelihood(given(parameters, w), frames) for w in vectors[:, None]]
        return logsumexp(each, b=shares / shares.sum())
    parameters = _as_chain(parameters)
    initial, transition = parameters.get("initial", np.ones(1)), parameters.get("transition", 1.0)
    scores = np.zeros((len(frames), len(initial)))
    if "emission" not in parameters:
        for t, state in np.ndindex(scores.shape):
            scores[t, state] = _state_score(parameters, state, frames, t)
        if "coefficients" in parameters:
            scores[0] = _gaussian(frames[0], opening[0], np.diag(opening[1]))
    paths, weights = enumerate_paths(log(initial), log(transition), scores)
    if "durations" in parameters:
        emitted = scores[np.arange(len(frames)), paths].sum(1)
        weights = emitted + [_visits_score(parameters, path) for path in paths]
    if "emission" in parameters:
        weights += [linear_score(parameters, path, frames) for path in paths]
    return logsumexp(weights)


def path_log_density(parameters, path, frames):
    """log p(continuous path, frames) of a switching LDS, summed over every path of regimes.

    The path's padding is standard normal.
    """
    count = len(parameters["initial"])
    noise = parameters.get("emission_covariance")
    if noise is None:
        noise = parameters["emission_variances"][..., None] * np.eye(frames.shape[1])
    readouts = [
        np.broadcast_to(own, (count, *own.shape[-axes:]))
        for own, axes in ((parameters["emission"], 2), (parameters["emission_bias"], 1), (noise, 2))
    ]
    scores = np.zeros((len(frames), count))
    for t, k in np.ndindex(scores.shape):
        moments = parameters["start_mean"], parameters["start_covariance"]
        if t:
            mean = parameters["dynamics"][k] @ path[t - 1] + parameters["dynamics_bias"][k]
            moments = mean, parameters["dynamics_covariance"][k]
        weights, bias, covariance = (own[k] for own in readouts)
        scores[t, k] = _gaussian(path[t], *moments)
        scores[t, k] += _gaussian(frames[t], weights @ path[t] + bias, covariance)
    paths, weights = enumerate_paths(
        log(parameters["initial"]), log(parameters["transition"]), scores
    )
    if "durations" in parameters:
        emitted = scores[np.arange(len(frames)), paths].sum(1)
        weights = emitted + [_visits_score(parameters, own) for own in paths]
    padding = path[len(frames) :]
    return logsumexp(weights) - (padding**2 + np.log(2 * np.pi)).sum() / 2
