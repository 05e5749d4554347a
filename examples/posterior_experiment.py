"""How many states does a spoken digit have, and how does the answer depend on the prior?

Usage: python posterior_experiment.py FSDD/recordings
"""

import sys
from pathlib import Path

import sonorant
from sonorant.models import StickBreakingHMM

takes = sorted(Path(sys.argv[1]).glob("7_jackson_?.wav"))
data = sonorant.load(takes, columns=["energy", "c1", "c2"])

for concentration in (0.5, 3.0):
    model = StickBreakingHMM(max_states=16, emission="diagonal", concentration=concentration)
    fit = sonorant.fit(model, data, "gibbs", chains=2, draws=500)
    print(f"concentration {concentration}: R-hat {fit.diagnostics['r_hat']:.2f}")
    print(f"  states in use: {fit.state_count}")
    for states, probability in fit.states_used_posterior.items():
        print(f"  {states:2} states  {probability:.2f}")
