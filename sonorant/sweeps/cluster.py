"""Jobs on the workers of a Dask cluster."""

import functools
import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
from tqdm.auto import tqdm

from sonorant.inference.jobs import Job, run
from sonorant.inference.resources import Resources
from sonorant.inference.result import Fit
from sonorant.runtime.parallel import Capacity

_THREADS = itertools.count()


def connect(address: str) -> Any:
    try:
        from distributed import Client
    except ImportError:
        raise ValueError("a scheduler needs Dask; install sonorant[dask]") from None
    return Client(address, timeout=10, set_as_default=False)


def run_remotely(
    client: Any, shared: Any, tasks: Sequence[Callable[[Any], Any]]
) -> Iterator[tuple[int, Callable[[], Any]]]:
    """As each task ends, its index and a function that returns its result or raises its error.

    `shared`, which holds the data, is sent once. It is a task's result and not scattered, so that
    the scheduler can make it again when a worker is lost.
    """
    from distributed import as_completed

    source = client.submit(_same, shared, pure=False)
    futures = {client.submit(task, source, pure=False): i for i, task in enumerate(tasks)}
    for future in as_completed(list(futures), loop=client.loop):
        yield futures.pop(future), future.result


def run_on_worker(job: Job, resources: Resources) -> Fit:
    """A worker keeps checkpoints if it sees the sweep's folder, and gives a job one thread.

    Its threads take its devices in turn.
    """
    if resources.checkpoint and not Path(resources.checkpoint).parent.is_dir():
        resources = replace(resources, checkpoint=None)
    capacity, devices = resources.capacity(job.bytes), jax.local_devices()
    own = None
    if len(devices) > 1:
        own = devices[_thread_number(threading.get_ident()) % len(devices)]
    with jax.default_device(own):
        return run(job, resources, tqdm(disable=True), capacity if capacity.fused else Capacity())


@functools.cache
def _thread_number(identity: int) -> int:
    return next(_THREADS)


def _same[T](value: T) -> T:
    return value
