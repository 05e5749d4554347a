"""Which model predicts unseen motion capture best? Writes report.html.

Usage: python comparison_study.py MOCAP6/sensor_data_per_tstep.csv
"""

import sys

import sonorant
from sonorant.models import LDS, GaussianHMM
from sonorant.plots import write_report

data = sonorant.load(sys.argv[1], sequence_column="seq_id")
models = {"HMM": GaussianHMM(6), "autoregressive HMM": GaussianHMM(6, "ar"), "LDS": LDS(6)}
fits = {name: sonorant.fit(model, data, restarts=1) for name, model in models.items()}

ranking = sonorant.compare(fits, folds=3)
print(ranking)
write_report(fits, "report.html", ranking)
