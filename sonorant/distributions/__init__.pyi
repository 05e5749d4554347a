from .hdp import HDPRows
from .hidden_markov import HiddenMarkov
from .regression import Regression
from .state_space import LinearStateSpace
from .sticks import Dirichlet, Sticks

__all__ = ["Dirichlet", "HDPRows", "HiddenMarkov", "LinearStateSpace", "Regression", "Sticks"]
