"""Chain recursions on plain arrays. They know no model, and work under jit, vmap and grad."""

from sonorant.kernels.forms import strategy
from sonorant.kernels.graph import (
    Arcs,
    Graph,
    graph_log_likelihood,
    graph_posterior,
    graph_viterbi,
    stack_graphs,
)
from sonorant.kernels.hmm.inference import (
    HMMFiltered,
    HMMPosterior,
    hmm_filter,
    hmm_log_likelihood,
    hmm_posterior,
    hmm_sample,
    hmm_viterbi,
)
from sonorant.kernels.kalman.inference import (
    kalman_filter,
    kalman_log_likelihood,
    kalman_sample,
    kalman_smoother,
)
from sonorant.kernels.kalman.linear_gaussian import KalmanFiltered, KalmanSmoothed, LinearGaussian
from sonorant.kernels.semi_markov import (
    SegmentPath,
    SegmentPosterior,
    segment_sums,
    semi_markov_forward,
    semi_markov_log_likelihood,
    semi_markov_posterior,
    semi_markov_sample,
    semi_markov_viterbi,
)
from sonorant.kernels.warping import warp_template

__all__ = [
    "Arcs",
    "Graph",
    "HMMFiltered",
    "HMMPosterior",
    "KalmanFiltered",
    "KalmanSmoothed",
    "LinearGaussian",
    "SegmentPath",
    "SegmentPosterior",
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
    "segment_sums",
    "semi_markov_forward",
    "semi_markov_log_likelihood",
    "semi_markov_posterior",
    "semi_markov_sample",
    "semi_markov_viterbi",
    "stack_graphs",
    "strategy",
    "warp_template",
]
