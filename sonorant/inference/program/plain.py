"""A model's program on a data set, for NumPyro's own samplers and handlers."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from numpyro.primitives import Messenger

from sonorant.data.batch import one_per_row, one_row_per_group
from sonorant.data.dataset import Dataset
from sonorant.data.encoding import Encoding
from sonorant.distributions.groups import AbstractGrouped
from sonorant.distributions.sequences import ProgramData, Sequences
from sonorant.distributions.sites import AbstractConjugateSite, Regressions
from sonorant.inference.program.running import Message, run


class _Plainly(Messenger):
    """Adds what the drivers do themselves: naming each regression's parameters, and sampling the
    latent variables that the likelihood cannot sum out.
    """

    def __init__(self, observe: bool) -> None:
        self.observe = observe
        super().__init__()

    def process_message(self, site: Message) -> None:
        if site["type"] != "sample":
            return
        prior = site["fn"]
        if isinstance(prior, Sequences):
            site["fn"] = Sequences(prior.process.sample_sites(prior.template), prior.data)
        if isinstance(prior, AbstractConjugateSite) and 0 in prior.given.point_shape:
            settled = prior.given.features(jnp.zeros(prior.given.point_shape))
            site.update(type="deterministic", value=prior.value_of(settled))
        elif site["is_observed"] and not self.observe and isinstance(prior, Sequences):
            site.update(value=None, is_observed=False)

    def postprocess_message(self, site: Message) -> None:
        if site["type"] == "sample" and isinstance(site["fn"], Regressions):
            for name, value in site["fn"].own_block.describe(site["value"]).items():
                numpyro.deterministic(name, value)


def run_plainly(model: Any, data: Dataset, encoding: Encoding, observe: bool) -> None:
    frames, packing = [encoding.apply(own) for own in data], one_per_row(data.lengths)
    program, inputs = model.program, model.inputs_for(data, frames)
    batch = packing.batch(frames, np.float64, inputs=inputs, groups=data.group_index)
    given, grouped = ProgramData(batch, encoding, len(data.group_names)), []

    def look() -> None:
        grouped.append(isinstance(run(program, given, {}).process(()), AbstractGrouped))

    jax.eval_shape(look)
    if grouped[0]:
        packing = one_row_per_group(data.lengths, data.group_index)
        given = ProgramData(packing.batch(frames, np.float64, inputs=inputs), encoding)
    with _Plainly(observe):
        program(given)
