"""What a sweep has finished, on disk. Each result is filed under the digest of its job."""

import json
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from sonorant.data.formats.writers import as_text, write_csv
from sonorant.inference.comparison import Comparison, Ranking
from sonorant.inference.jobs import Job
from sonorant.inference.storage import is_whole, saved_job
from sonorant.inference.validation import Terms
from sonorant.runtime.destinations import check_run_free
from sonorant.runtime.inputs import check_not_input
from sonorant.runtime.store import DAMAGE, write_json

_MARKER = "sweep.json"


class SweepFolder:
    def __init__(self, path: Path) -> None:
        check_run_free(path, True, _MARKER, "a sweep's folder")
        self.path, self.checkpoints = path, path / "checkpoints"

    def begin(self, jobs: Mapping[str, Job], overwrite: bool) -> None:
        """Refuse to replace fits of other data or settings, and withdraw any earlier ranking."""
        for name, job in jobs.items():
            path = self.fit_path(name)
            if not overwrite and path.exists() and saved_job(path) != job.digest:
                raise FileExistsError(
                    f"{path}: was fitted to other data or settings; "
                    "choose another folder, or overwrite it (--overwrite)"
                )
        self.path.mkdir(parents=True, exist_ok=True)
        # The marker comes first, so that a folder left by any crash is known as a sweep's.
        (self.path / _MARKER).touch()
        write_json(self.path / _MARKER, {"runs": list(jobs)})
        for name in ("comparison.json", "comparison.csv"):
            check_not_input(self.path / name)
            (self.path / name).unlink(missing_ok=True)

    def fit_path(self, name: str) -> Path:
        return self.path / "fits" / name

    def has_fit(self, name: str, job: Job) -> bool:
        return saved_job(self.fit_path(name)) == job.digest and is_whole(self.fit_path(name))

    def scores_path(self, key: str) -> Path:
        return self.path / "scores" / f"{key}.json"

    def write_scores(self, key: str, terms: Terms, converged: bool) -> None:
        write_json(self.scores_path(key), {"terms": terms.tolist(), "converged": converged})

    def read_scores(self, key: str) -> tuple[Terms, bool]:
        scores = json.loads(self.scores_path(key).read_bytes())
        return np.array(scores["terms"]), scores["converged"]

    def has_scores(self, key: str) -> bool:
        try:
            self.read_scores(key)
        except (FileNotFoundError, *DAMAGE):
            return False
        return True

    def write_failures(self, failures: Mapping[str, str]) -> None:
        write_json(self.path / "failures.json", dict(sorted(failures.items())))

    def write_comparison(self, comparison: Comparison) -> None:
        rows = ((as_text(ranking.run), *ranking[1:]) for ranking in comparison)
        write_csv(self.path / "comparison.csv", Ranking._fields, rows)
        write_json(self.path / "comparison.json", [ranking._asdict() for ranking in comparison])
