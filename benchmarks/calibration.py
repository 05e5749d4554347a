"""Simulation-based calibration. Arguments: the number of replicates, then methods."""

import sys
import warnings

from common import header, row

from sonorant.inference import calibrate
from sonorant.models import LDS, GaussianHMM, StickBreakingHMM, SupervectorHMM, SwitchingLDS

MODELS = {
    "HMM": GaussianHMM(2),
    "stick-breaking HMM": StickBreakingHMM(3, "diagonal"),
    "LDS": LDS(1),
    "switching LDS": SwitchingLDS(2, 1, transitions="dirichlet"),
    "supervector HMM": SupervectorHMM(2, 1),
}
SETTINGS = {
    "gibbs": {"chains": 1, "warmup": 50, "draws": 100},
    "nuts": {"chains": 1, "warmup": 150, "draws": 150},
    "vi": {},
}


def measure(name, method, replicates, note="", **options):
    settings = SETTINGS[method] | options
    result = calibrate(MODELS[name], 2, [8, 8], method, replicates, restarts=1, **settings)
    coverage = ", ".join(f"{100 * share:.0f}" for share in result.coverage())
    row(name + note, method, f"{result.p_value:.2g}", coverage)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    replicates = int(sys.argv[1]) if len(sys.argv) > 1 else 200
    header("model", "method", "p of uniform ranks", "90% intervals cover, %")
    for method in sys.argv[2:] or SETTINGS:
        for name in MODELS:
            measure(name, method, replicates)
    for name in ("LDS", "switching LDS"):
        measure(name, "gibbs", 2 * replicates, ", values within 10", limit=10)
    measure("HMM", "gibbs", replicates, ", data scaled by 1.5", distort=lambda values: 1.5 * values)
