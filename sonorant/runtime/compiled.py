"""Compiled programs that outlive the process.

JAX's own cache is a global setting, and still traces and lowers a function in order to look it up.
This one is keyed by the package's source and the arguments' shapes, so a hit costs neither.
"""

import copyreg
import functools
import hashlib
import os
import pickle
import platform
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import serialize_executable

from sonorant.kernels import forms
from sonorant.runtime.eviction import evict, remove

_MOST_BYTES, _MOST_IN_MEMORY = 10**9, 256
_UNOPTIMIZED: Any = {"xla_backend_optimization_level": 0, "xla_llvm_disable_expensive_passes": True}
_LIBRARIES = "jax", "jaxlib", "equinox", "numpy", "numpyro", "optax"


class _Signature(NamedTuple):
    """All that a compiled program depends on. `leaves` has an array's type, or a static value."""

    function: Callable
    tree: Any
    leaves: tuple
    settings: tuple


def compiled_briefly[T](function: Callable[..., T]) -> Callable[..., T]:
    """`compiled` without optimising, for a function whose work is small whatever the data."""
    return compiled(function, optimize=False)


def compiled[T](function: Callable[..., T], optimize: bool = True) -> Callable[..., T]:
    """`eqx.filter_jit` for a function of positional arguments that returns only arrays."""
    plain = eqx.filter_jit(function)

    @functools.wraps(function)
    def call(*arguments: Any) -> T:
        leaves, tree = jax.tree.flatten(arguments)
        arrays = [leaf for leaf in leaves if eqx.is_array(leaf)]
        if not _on_first_device(arrays):
            return plain(*arguments)
        # 1, 1.0 and True are equal, so a static value goes with its type.
        kinds = tuple(jax.typeof(x) if eqx.is_array(x) else (type(x), x) for x in leaves)
        unoptimized = not optimize or jax.config.read("jax_disable_most_optimizations")
        settings = unoptimized, jax.config.jax_enable_x64, forms.CURRENT.value
        with _FINDING:
            program = _program(_Signature(function, tree, kinds, settings))
        return program(arrays)

    return call


def _on_first_device(arrays: list[Any]) -> bool:
    config = jax.config
    if config.jax_disable_jit or config.jax_debug_nans or config.jax_default_device:
        return False
    placed = (array for array in arrays if isinstance(array, jax.Array))
    return not any(isinstance(own, jax.core.Tracer) or own.committed for own in placed)


class _Program:
    """Threads that want the same program wait for the first to load or compile it."""

    def __init__(self, signature: _Signature) -> None:
        self.signature, self.lock = signature, threading.Lock()
        self.executable: Any = None

    def __call__(self, arrays: list[Any]) -> Any:
        with self.lock:
            if self.executable is None:
                path = _path_of(self.signature)
                self.executable = (path and _load(path)) or self._compile(arrays, path)
        return self.executable(arrays)

    def _compile(self, arrays: list[Any], path: Path | None) -> Any:
        function, tree, kinds, (unoptimized, *_) = self.signature

        def of_arrays(arrays: list[Any]) -> Any:
            given = iter(arrays)
            leaves = [kind[1] if isinstance(kind, tuple) else next(given) for kind in kinds]
            with forms.RUN_OFTEN(False):
                return function(*tree.unflatten(leaves))

        # A program that came from JAX's own cache cannot be stored, so it gets a new name.
        of_arrays.__name__ = function.__name__ + (f"_{os.urandom(4).hex()}" if path else "")
        executable = jax.jit(of_arrays).lower(arrays).compile(_UNOPTIMIZED if unoptimized else None)
        if path:
            _store(path, executable)
        return executable


_FINDING = threading.Lock()
_program = functools.lru_cache(_MOST_IN_MEMORY)(_Program)


@functools.cache
def code_digest() -> str:
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    code = b"".join(path.read_bytes() for path in sources) + jax.__version__.encode()
    return hashlib.sha256(code).hexdigest()[:8]


@functools.cache
def _machine() -> str:
    """Machines that share a home folder may differ in their libraries and processors."""
    from importlib.metadata import version

    features = np.show_config("dicts")["SIMD Extensions"]
    device = jax.local_devices()[0]
    hardware = features, device.device_kind, device.client.platform_version
    about = [version(name) for name in _LIBRARIES], hardware, platform.platform()
    return repr((about, os.environ.get("XLA_FLAGS")))


def _is_ours(tree: Any) -> bool:
    """Whether all its classes are covered by the digests of our code and of the libraries."""
    node = tree.node_data()
    packages = "builtins", "sonorant", *_LIBRARIES
    known = node is None or node[0].__module__.split(".")[0] in packages
    return known and all(map(_is_ours, tree.children()))


def _named(leaf: Any) -> str:
    if isinstance(leaf, tuple) and callable(leaf[1]):
        return _named(leaf[1])
    if callable(leaf) and leaf.__module__.startswith("sonorant.") and "<" not in leaf.__qualname__:
        return f"{leaf.__module__}.{leaf.__qualname__}"
    return repr(leaf)


def _path_of(signature: _Signature) -> Path | None:
    """None if the program holds a user's code, which could change under the same name."""
    import platformdirs

    function, tree, leaves, settings = signature
    text = repr([_named(function), tree, list(map(_named, leaves)), settings])
    # Text that has an address or has been shortened does not identify its value.
    vague = " at 0x" in text or "..." in text
    if vague or not _is_ours(tree) or not jax.config.jax_enable_compilation_cache:
        return None
    options = {name: own for name, own in jax.config.values.items() if "cache" not in name}
    key = hashlib.sha256(f"{text}{options}{code_digest()}{_machine()}".encode()).hexdigest()
    folder = jax.config.jax_compilation_cache_dir or platformdirs.user_cache_path("sonorant")
    return Path(folder, "programs", f"{function.__name__}-{key[:32]}.program")


def _load(path: Path) -> Any:
    """None unless it is whole and the user's own, since a program is code that will run."""
    try:
        if hasattr(os, "getuid") and path.stat().st_uid != os.getuid():
            return None
        content = path.read_bytes()
    except OSError:
        return None
    checksum, body = content[:32], content[32:]
    if hashlib.sha256(body).digest() != checksum:
        remove(path)
        return None
    if b"lapack" in body:
        _link_lapack()
    program, inputs, outputs = pickle.loads(body)
    return serialize_executable.deserialize_and_load(
        program, inputs, outputs, execution_devices=jax.local_devices()[:1]
    )


@functools.cache
def _link_lapack() -> None:
    """JAX finds its routines on first lowering a call to one, which a loaded program skips."""
    jax.jit(jnp.linalg.cholesky).lower(jax.ShapeDtypeStruct((3, 3), np.float32))


def _default_layout() -> Any:
    return getattr(jax.core.ShapedArray((), np.float32), "layout", None)


def _store(path: Path, executable: Any) -> None:
    """A full or read-only disk only costs time later. The checksum shows an unfinished file."""
    if (layout := _default_layout()) is not None:
        # JAX compares it by identity, so the arrays of a loaded program would match no others.
        copyreg.pickle(type(layout), lambda _: (_default_layout, ()))
    body = pickle.dumps(serialize_executable.serialize(executable))
    with suppress(OSError):
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        path.write_bytes(hashlib.sha256(body).digest() + body)
        evict(path.parent.glob("*.program"), _MOST_BYTES)
