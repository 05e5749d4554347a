from .hdp import HDPRows
from .hidden_chain import HiddenChain
from .hidden_markov import HiddenMarkov
from .regression import Regression
from .sequences import Sequences
from .sites import Probabilities
from .state_space import LinearStateSpace
from .sticks import Dirichlet, Sticks

__all__ = [
    "Dirichlet",
    "HDPRows",
    "HiddenChain",
    "HiddenMarkov",
    "LinearStateSpace",
    "Probabilities",
    "Regression",
    "Sequences",
    "Sticks",
]
