"""The TOML file that describes a sweep."""

import dataclasses
import difflib
import itertools
import math
import re
import tomllib
import unicodedata
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from sonorant.data.formats.tables.columns import column_key
from sonorant.data.formats.text import read_text
from sonorant.inference.fitting import DRIVERS, choose_driver
from sonorant.inference.model import AbstractModel
from sonorant.inference.part import check_count
from sonorant.models.catalog import build_model, options_of
from sonorant.runtime.notices import listing

MOST_FITS = 100_000
_LOADING = ("features", "columns", "sequence_column", "clock", "missing", "groups")
_TOP = ("inputs", "held_out", "seeds", "folds", "models", *_LOADING)
_SYNTAX = (
    "In TOML, text goes in straight quotes (single ones around a backslash), lists are [1, 2], "
    "decimals take a point, spaces are plain, and a title begins with #."
)
_ALIASES = {"input": "inputs", "seed": "seeds", "num_states": "states", "max_states": "states"}


class Candidate(NamedTuple):
    """One point of the grid. Its `name` is safe as that of a folder."""

    name: str
    model: AbstractModel
    method: str | None
    seed: int
    settings: dict[str, Any]


class Spec(NamedTuple):
    inputs: list[Path]
    held_out: list[Path]
    loading: dict[str, Any]
    folds: int
    candidates: list[Candidate]


def read_spec(path: Path) -> Spec:
    """Read and check a whole spec. Its paths are relative to its folder."""
    text = read_text(path)
    try:
        return _parse(tomllib.loads(text), path.parent)
    except tomllib.TOMLDecodeError as error:
        raise ValueError(f"{path}: {error}. {_SYNTAX}") from None
    except (ValueError, TypeError) as error:
        raise ValueError(f"{path}: {error}") from None


def _parse(document: dict[str, Any], folder: Path) -> Spec:
    top = _known(document, _TOP, "the spec")
    for key in ("inputs", "models"):
        if not top.get(key):
            raise ValueError(f"there are no {key}; give inputs = [...] and a [[models]] table")
    if "held_out" in top and "folds" in top:
        raise ValueError("give held_out or folds, but not both")
    folds = _word(top.get("folds", 5))
    seeds = list(map(_word, _choices(top.get("seeds", 0), "seeds")))
    check_count("folds", folds, least=2, most=1000)
    for seed in seeds:
        check_count("a seed", seed, least=0)
    found = (one for table in _choices(top["models"], "models") for one in _grid(table, seeds))
    candidates = {candidate.name: candidate for candidate in found}
    _check_size(len(candidates) * (1 if "held_out" in top else folds + 1))
    inputs = _paths(top["inputs"], "inputs", folder)
    held_out = _paths(top["held_out"], "held_out", folder) if "held_out" in top else []
    loading = {key: top[key] for key in _LOADING if key in top}
    return Spec(inputs, held_out, loading, folds, list(candidates.values()))


def _grid(table: Any, seeds: list[int]) -> Iterator[Candidate]:
    if not isinstance(table, dict) or "model" not in map(column_key, table):
        raise ValueError('every [[models]] table needs a line such as model = "hmm"')
    names = next(value for key, value in table.items() if column_key(key) == "model")
    settings = {f.name for driver in DRIVERS.values() for f in dataclasses.fields(driver)}
    for name in (_word(_text(name, "model")) for name in _choices(names, "model")):
        own = options_of(name)
        given = _known(table, {"model", "method", *own, *settings}, f"the model {name}")
        axes = {key: _choices(value, key) for key, value in given.items() if key != "model"}
        _check_size(math.prod(map(len, axes.values())) * len(seeds))
        for *values, seed in itertools.product(*axes.values(), seeds):
            point = dict(zip(axes, map(_word, values), strict=True))
            title = [name, *(f"{key}={point[key]}" for key in sorted(point)), f"seed={seed}"]
            method = point.pop("method", None)
            model = build_model(name, **{key: point.pop(key) for key in point.keys() & own})
            choose_driver(model, method, point)
            yield Candidate(re.sub(r"[^\w=.,+-]", "", ",".join(title)), model, method, seed, point)


def _known(table: dict[str, Any], keys: Collection[str], owner: str) -> dict[str, Any]:
    """The table under the keys as we spell them."""
    found = {}
    for written, value in table.items():
        key = _ALIASES.get(column_key(written), column_key(written))
        if key in found:
            raise ValueError(f"{owner} has {key} twice")
        if key not in keys:
            close = difflib.get_close_matches(key, keys, 1)
            hint = f"did you mean {close[0]!r}?" if close else f"it has {listing(sorted(keys), 40)}"
            hint = "put it above the first [[models]]" if key in _TOP else hint
            raise ValueError(f"{owner} has no key {written!r}; {hint}")
        found[key] = value
    return found


def _choices(value: Any, key: str) -> list[Any]:
    if value == []:
        raise ValueError(f"{key} is an empty list")
    return value if isinstance(value, list) else [value]


def _paths(value: Any, key: str, folder: Path) -> list[Path]:
    return [folder / Path(_text(name, key)).expanduser() for name in _choices(value, key)]


def _text(value: Any, key: str) -> str:
    if not isinstance(value, str):
        raise ValueError(f"{key} must be text in quotes, not {value!r}")
    return value


def _word(value: Any) -> Any:
    """A name in our spelling, or the number that is in the quotes."""
    if not isinstance(value, str):
        return value
    word = unicodedata.normalize("NFKC", value).strip().lower()
    if re.fullmatch(r"\d+(\.\d+)?", word):
        return float(word) if "." in word else int(word)
    return word


def _check_size(fits: int) -> None:
    if fits > MOST_FITS:
        raise ValueError(f"it asks for {fits:,} fits or more, and the limit is {MOST_FITS:,}")
