"""NumPyro distributions over the kernels, and the conjugate priors of the models."""

from sonorant.distributions.hdp import HDPRows
from sonorant.distributions.hidden_markov import HiddenMarkov
from sonorant.distributions.regression import Regression
from sonorant.distributions.state_space import LinearStateSpace
from sonorant.distributions.sticks import Dirichlet, Sticks

__all__ = ["Dirichlet", "HDPRows", "HiddenMarkov", "LinearStateSpace", "Regression", "Sticks"]
