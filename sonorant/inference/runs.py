"""A fit into a folder, as the command line makes it: safe to interrupt, and to run again."""

from dataclasses import replace
from pathlib import Path

from sonorant.inference.fitting import complete
from sonorant.inference.jobs import Job
from sonorant.inference.resources import Resources
from sonorant.inference.result import Fit, read_fit
from sonorant.inference.storage import saved_job
from sonorant.runtime.checkpoint import folder_beside, tidy_beside
from sonorant.runtime.notices import notify
from sonorant.runtime.store import FIT


def fit_into(out: Path, job: Job, resources: Resources, overwrite: bool) -> Fit | None:
    """The saved fit, in the process that saves it. Until then, checkpoints lie beside `out`."""
    folder, sharding = folder_beside(out), resources.sharding
    earlier = None
    if sharding.leads and not overwrite and saved_job(out) == job.digest:
        try:
            earlier = read_fit(out)
        except ValueError as damage:
            notify(f"{damage}. It is this very fit, so it is made again.")
            overwrite = True
    done = sharding.agreed(not sharding.leads or earlier is not None)
    if sharding.leads and not done:
        FIT.check_destination(out, overwrite)
    result = None if done else complete(job, replace(resources, checkpoint=folder))
    if not sharding.leads:
        return None
    if result:
        result.save(out, overwrite=overwrite)
    else:
        notify(f"{out} already holds this very fit.")
    tidy_beside(out, job.digest)
    return result or earlier
