"""Chain recursions on plain arrays. They know no model, and work under jit, vmap and grad."""

from sonorant.kernels.hmm import (
    HMMFiltered,
    HMMPosterior,
    hmm_filter,
    hmm_log_likelihood,
    hmm_posterior,
    hmm_sample,
    hmm_viterbi,
)

__all__ = [
    "HMMFiltered",
    "HMMPosterior",
    "hmm_filter",
    "hmm_log_likelihood",
    "hmm_posterior",
    "hmm_sample",
    "hmm_viterbi",
]
