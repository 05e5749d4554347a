"""Chain recursions on plain arrays. They know no model, and work under jit, vmap and grad."""

from sonorant.kernels.graph import (
    Arcs,
    Graph,
    graph_log_likelihood,
    graph_posterior,
    graph_viterbi,
    stack_graphs,
)
from sonorant.kernels.hmm import (
    HMMFiltered,
    HMMPosterior,
    hmm_filter,
    hmm_log_likelihood,
    hmm_posterior,
    hmm_sample,
    hmm_viterbi,
)
from sonorant.kernels.kalman import (
    kalman_filter,
    kalman_log_likelihood,
    kalman_sample,
    kalman_smoother,
)
from sonorant.kernels.linear_gaussian import KalmanFiltered, KalmanSmoothed, LinearGaussian

__all__ = [
    "Arcs",
    "Graph",
    "HMMFiltered",
    "HMMPosterior",
    "KalmanFiltered",
    "KalmanSmoothed",
    "LinearGaussian",
    "graph_log_likelihood",
    "graph_posterior",
    "graph_viterbi",
    "hmm_filter",
    "hmm_log_likelihood",
    "hmm_posterior",
    "hmm_sample",
    "hmm_viterbi",
    "kalman_filter",
    "kalman_log_likelihood",
    "kalman_sample",
    "kalman_smoother",
    "stack_graphs",
]
