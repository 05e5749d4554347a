"""One pass over ten hours of features, compiled for an H100: kernels in sequence, and memory.

Needs the `cuda` extra and JAX_PLATFORMS=cpu, but no GPU. Nothing runs, so it gives no times.
"""

import re
from functools import cache

import equinox as eqx
import jax
import numpy as np
from common import header, row
from jax.experimental import topologies

from sonorant.inference.drivers import stochastic
from sonorant.inference.drivers.ascent import estimate, mean_field
from sonorant.inference.fitting import make_job
from sonorant.inference.problem import Problem
from sonorant.kernels import forms
from sonorant.kernels.rescue import WITHOUT_RESCUE
from sonorant.models import LDS, GaussianHMM

SEQUENCES, FRAMES, FEATURES = 7200, 500, 39
DEVICE = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "registers_per_block_limit": 65536,
    "registers_per_core_limit": 65536,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 65535,
    "block_dim_limit_z": 65535,
    "shared_memory_per_block": 49152,
    "shared_memory_per_block_optin": 232448,
    "shared_memory_per_core": 233472,
    "l2_cache_size": 52428800,
    "memory_bandwidth": 3352320000000,
    "device_memory_size": 85049802752,
    "cuda_compute_capability": "{ major: 9 }",
}


@cache
def on_h100():
    jax.devices()  # Loads the CUDA plugin.
    fields = " ".join(f"{name}: {value}" for name, value in DEVICE.items())
    config = (
        f'platform_name: "CUDA" gpu_device_info {{ {fields} }} '
        "dnn_version_info { major: 9 minor: 12 } runtime_version { major: 13 }"
    )
    card = topologies.get_topology_desc("h100", "cuda", target_config=config, topology="1x1x1")
    return jax.sharding.make_single_device_sharding(card.devices[0])


def compile_for_h100(function, *arguments):
    def has_shape(leaf):
        return eqx.is_array(leaf) or isinstance(leaf, jax.ShapeDtypeStruct)

    arrays, rest = eqx.partition(arguments, has_shape)
    shapes = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=on_h100()), arrays
    )
    lowered = jax.jit(lambda arrays: function(*eqx.combine(arrays, rest))).lower(shapes)
    return lowered.compile({"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False})


def kernels_in_sequence(program):
    """A loop whose length depends on the data, such as a rescue, counts once."""
    totals, name = {}, None
    # A computation is printed before those that call it, and the entry last.
    for line in program.as_text().splitlines():
        if opening := re.match(r"(?:ENTRY )?%(\S+) \(.*\{$", line):
            name = opening[1]
            totals[name] = 0
        elif inner := re.search(r" (?:while\(.*body|call\(.*to_apply)=%([\w.-]+)", line):
            trips = re.search(r'"known_trip_count":\{"n":"(\d+)"', line)
            totals[name] += totals[inner[1]] * (int(trips[1]) if trips else 1)
        elif re.search(r" (fusion|custom-call|copy|sort)\(", line):
            totals[name] += 1
    return totals[name]


def measure(title, model, features=FEATURES, epoch=False):
    frames = np.random.default_rng(0).standard_normal((SEQUENCES, FRAMES, features), np.float32)
    job = make_job(model, frames, "vi", 0)
    program = job.program
    dtype = "float32" if program.structure.single_precision else "float64"
    problem = Problem(program).placing(program.batch(job.data, job.packing, dtype))
    statistics = {name: prior.no_statistics() for name, prior in problem.priors().items()}

    def iteration(problem, statistics):
        features, _ = estimate(mean_field, problem.priors(), statistics)
        # As in a fit, which compiles the rescue in log space only once it is needed.
        with WITHOUT_RESCUE(True):
            return problem.expected_statistics(features, None)

    def report(work, compiled):
        memory = compiled.memory_analysis()
        needed = memory.temp_size_in_bytes + memory.argument_size_in_bytes
        row(f"{title}, {work}", kernels_in_sequence(compiled), needed / 1e9, job.bytes / 1e9)

    report("an iteration", compile_for_h100(iteration, problem, statistics))
    if not epoch:
        return
    size = -(-stochastic.default_batch_frames() // FRAMES)
    picks = np.zeros((SEQUENCES // size, size), int)
    arguments = problem, statistics, None, picks, np.ones(len(picks)), np.array(1.0)
    report("an svi epoch", compile_for_h100(stochastic._steps.__wrapped__, *arguments))


if __name__ == "__main__":
    # The default backend stays the CPU, so the layout for an accelerator has to be asked for.
    forms.on_accelerator = lambda: True
    jax.config.update("jax_enable_x64", True)
    header("work", "kernels in sequence", "XLA's GB", "our estimate")
    forms.has_fused_kernel = lambda: True
    measure("32 diagonal states", GaussianHMM(32, "diagonal"), epoch=True)
    measure("32 full states", GaussianHMM(32))
    measure("64 diagonal states, 2 features", GaussianHMM(64, "diagonal"), 2)
    measure("4 diagonal states", GaussianHMM(4, "diagonal"))
    measure("16 mixtures of 3", GaussianHMM(16, "mixture"))
    measure("LDS(8)", LDS(8), epoch=True)
    measure("LDS(2), 4 features", LDS(2), 4)
    with forms.strategy("by-shape"):
        measure("by shape, 32 diagonal states", GaussianHMM(32, "diagonal"))
        measure("by shape, 4 diagonal states", GaussianHMM(4, "diagonal"))
        measure("by shape, LDS(8)", LDS(8))
