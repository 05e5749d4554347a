"""Sequences of frames in memory, with their names and where they came from."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float

from sonorant.data.features import AudioFeatures
from sonorant.data.formats.tables.clocks import frame_period, rates_differ
from sonorant.data.formats.tables.columns import column_key
from sonorant.data.front_end import FrontEnd
from sonorant.runtime.notices import listing


@dataclass(frozen=True)
class LoadSettings:
    """What it takes to read more files in the same way. The fields are as for `load`.

    If `inherited` from a fit, columns and keys apply only to data that has them. `levels` has
    each text column's name, followed by its labels in the order of their numbers.
    """

    audio: AudioFeatures | None = None
    columns: tuple[str, ...] | None = None
    sequence_column: str | tuple[str, ...] | None = None
    group_by_folder: bool = False
    clock: str | None = None
    missing: tuple[str, ...] = ()
    inherited: bool = False
    inputs: tuple[str, ...] = ()
    factors: tuple[str, ...] = ()
    levels: tuple[tuple[str, ...], ...] = ()
    frame_rate: float | None = None

    def labels_of(self, column: str) -> tuple[str, ...]:
        """Those of a text column, and none for any other."""
        return next(
            (own[1:] for own in self.levels if column_key(own[0]) == column_key(column)), ()
        )

    @property
    def keys(self) -> tuple[str, ...]:
        keys = self.sequence_column or ()
        return (keys,) if isinstance(keys, str) else keys


@dataclass(frozen=True, eq=False, repr=False)
class Dataset:
    """Sequences of frames, with their names and whatever else is known about them.

    `sonorant.load` makes one. It iterates as a list of arrays. An integer index gives one array,
    and a slice or a list of positions gives a smaller `Dataset`.

    Attributes:
        sequences: An array of shape (frames, features) for each sequence. NaN is missing.
        names: Each sequence's name, which for a file is its path without the suffix.
        columns: The names of the features, if they have any.
        times: For each sequence, the time of each frame, or None if it has no clock.
        settings: How the files were read, so that a fit can read more in the same way.
        groups: Each sequence's speaker, subject or device. Without them, each is its own group.
        inputs: For each sequence, covariates of shape (frames, inputs), which are not modelled.
        graphs: For each sequence, the graph of the state paths that it may take, such as a
            transcript's. The aligner sets them.
        front_end: What made the features from those that were read, if anything did.
        folder: Where the files were found.
        notices: The warnings that were given as they were read.

    Example:
        ```python
        import numpy as np
        import sonorant

        data = sonorant.load(np.random.default_rng(0).normal(size=(10, 50, 2)))
        training, held_out = data[:8], data[8:]
        print(training, held_out[0].shape)
        ```
    """

    sequences: tuple[Float[np.ndarray, "_frames features"], ...]
    names: tuple[str, ...]
    columns: tuple[str, ...] | None = None
    times: tuple[Float[np.ndarray, " _frames"] | None, ...] | None = None
    settings: LoadSettings = LoadSettings()
    groups: tuple[str, ...] | None = None
    inputs: tuple[Float[np.ndarray, "_frames inputs"], ...] | None = None
    graphs: tuple[Any, ...] | None = None
    front_end: FrontEnd | None = None
    folder: Path | None = None
    notices: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if not self.sequences:
            raise ValueError("there are no sequences")
        if self.groups is not None and len(self.groups) != len(self):
            raise ValueError(f"there are {len(self.groups)} groups for {len(self)} sequences")
        self._check_inputs()
        for name, frames in zip(self.names, self.sequences, strict=True):
            if not frames.size:
                raise ValueError(f"{name}: is empty (its shape is {frames.shape})")
            if frames.shape[1] != self.num_features:
                same_length = len(frames) == len(self.sequences[0]) > 1
                hint = "; they look transposed" if same_length else ""
                raise ValueError(
                    f"{name}: has {frames.shape[1]} features, "
                    f"but {self.names[0]} has {self.num_features}{hint}"
                )
            if np.isinf(frames).any():
                frame, column = np.argwhere(np.isinf(frames))[0]
                raise ValueError(
                    f"{name}: frame {frame} of {self.feature_names[column]} is infinite; "
                    "write NaN for a missing value"
                )

    def _check_inputs(self) -> None:
        if self.inputs is None:
            return
        if len(self.inputs) != len(self):
            raise ValueError(f"there are inputs for {len(self.inputs)} of {len(self)} sequences")
        for name, frames, inputs in zip(self.names, self.sequences, self.inputs, strict=True):
            if inputs.shape != (len(frames), self.num_inputs):
                raise ValueError(
                    f"{name}: needs {len(frames)} frames of {self.num_inputs} inputs, "
                    f"not {inputs.shape}"
                )
            if not (known := np.isfinite(inputs).all(1)).all():
                raise ValueError(
                    f"{name}: frame {known.argmin()} lacks an input, which no model can fill in"
                )

    @property
    def num_inputs(self) -> int:
        """The number of covariates."""
        return self.inputs[0].shape[1] if self.inputs else 0

    @property
    def input_names(self) -> tuple[str, ...]:
        """The names of the covariates.

        A text column gives one called `column=label` for each label but its first.
        """
        names: list[str] = []
        for name in self.settings.inputs:
            labels = self.settings.labels_of(name)
            names += [f"{name}={label}" for label in labels[1:]] if labels else [name]
        if len(names) == self.num_inputs:
            return tuple(names)
        return tuple(f"input {index}" for index in range(self.num_inputs))

    @property
    def num_features(self) -> int:
        """The number of values in a frame."""
        return self.sequences[0].shape[1]

    @property
    def feature_names(self) -> tuple[str, ...]:
        """The `columns`, or else "feature 0", "feature 1" and so on."""
        return self.columns or tuple(f"feature {index}" for index in range(self.num_features))

    @cached_property
    def lengths(self) -> np.ndarray:
        """The number of frames in each sequence, with shape (sequences,)."""
        lengths = np.array([len(frames) for frames in self.sequences])
        lengths.flags.writeable = False
        return lengths

    @cached_property
    def digest(self) -> str:
        """A SHA-256 hash of the frames, with their names, times, inputs and settings."""
        about = self.names, self.columns, self.groups, self.settings, self.lengths.tolist()
        digest = hashlib.sha256(repr(about).encode())
        clocks = (times for times in self.times or () if times is not None)
        for array in (*self.sequences, *clocks, *(self.inputs or ())):
            digest.update(np.ascontiguousarray(array))
        return digest.hexdigest()

    @property
    def num_frames(self) -> int:
        """The number of frames in all the sequences together."""
        return int(self.lengths.sum())

    @property
    def observed_lengths(self) -> np.ndarray:
        """The number of frames in each sequence that are not wholly missing."""
        blank = [np.isnan(frames).all(1).sum() for frames in self]
        return self.lengths - np.array(blank)

    @property
    def period(self) -> float | None:
        """The time from one frame to the next, if the longest sequence has an even clock."""
        return frame_period(self.times[int(self.lengths.argmax())]) if self.times else None

    def check_rate(self, period: float | None, owner: str) -> None:
        """Raise unless the frames come as often as those of `owner`, if both have clocks."""
        if period and rates_differ(self.period, period):
            raise ValueError(
                f"{self.names[0]}: has a frame every {self.period:.4g}, but {owner} has one every "
                f"{period:.4g}; resample it, or ignore the clock (--clock none)"
            )

    @property
    def group_names(self) -> tuple[str, ...]:
        """The distinct groups, in order of first appearance."""
        return tuple(dict.fromkeys(self.groups)) if self.groups else self.names

    @property
    def group_index(self) -> np.ndarray:
        """Each sequence's position in `group_names`."""
        if self.groups is None:
            return np.arange(len(self))
        positions = {name: index for index, name in enumerate(self.group_names)}
        return np.array([positions[name] for name in self.groups])

    def beginnings(self, lengths: int | Sequence[int] | np.ndarray) -> "Dataset":
        """Cut each sequence short, for example to forecast the rest of it.

        Args:
            lengths: The number of frames to keep: one for all sequences, or one for each.

        Returns:
            The first frames of each sequence and their inputs, without times.
        """
        ends = np.broadcast_to(lengths, len(self))

        def cut(arrays: Sequence[np.ndarray]) -> tuple[np.ndarray, ...]:
            return tuple(own[:end] for own, end in zip(arrays, ends, strict=True))

        inputs = self.inputs and cut(self.inputs)
        return replace(self, sequences=cut(self.sequences), times=None, inputs=inputs)

    def normalized(self, front_end: FrontEnd | None = None) -> "Dataset":
        """Remove as much of the speaker and the channel as can be, as the phone loop does.

        Each group is standardised. Audio first becomes cepstra above its background noise, and over
        64 other features become their principal components.

        Args:
            front_end: That of another data set, to treat this one alike. By default one is learnt
                from these sequences.

        Returns:
            A data set of the new features, or this one if it is normalised already.
        """
        if self.front_end:
            return self
        owners, audio = self.group_index, self.settings.audio
        members = [np.flatnonzero(owners == group) for group in range(owners.max() + 1)]
        speakers = [[self.sequences[index] for index in own] for own in members]
        front_end = front_end or FrontEnd.learn(speakers, self.columns, audio)
        made = [frames for own in speakers for frames in front_end(own, audio)]
        sequences = tuple(made[place] for place in np.argsort(np.concatenate(members)))
        return replace(self, sequences=sequences, columns=front_end.names, front_end=front_end)

    def by_group(self) -> dict[str, "Dataset"]:
        """Split the sequences by speaker, subject or device.

        Returns:
            Each group's sequences, by the group's name.
        """
        owners = self.group_index
        return {name: self[np.flatnonzero(owners == n)] for n, name in enumerate(self.group_names)}

    def __len__(self) -> int:
        return len(self.sequences)

    def __iter__(self) -> Iterator[np.ndarray]:
        return iter(self.sequences)

    def __getitem__(self, index: int | slice | Sequence[int] | np.ndarray) -> Any:
        """One sequence, or the Dataset of a slice or list of them."""
        if isinstance(index, int | np.integer):
            return self.sequences[index]
        chosen = np.arange(len(self))[index]
        return replace(
            self,
            sequences=tuple(self.sequences[i] for i in chosen),
            names=tuple(self.names[i] for i in chosen),
            times=self.times and tuple(self.times[i] for i in chosen),
            groups=self.groups and tuple(self.groups[i] for i in chosen),
            inputs=self.inputs and tuple(self.inputs[i] for i in chosen),
            graphs=self.graphs and tuple(self.graphs[i] for i in chosen),
        )

    def __repr__(self) -> str:
        return (
            f"Dataset({len(self)} sequences, {self.num_frames} frames, "
            f"{self.num_features} features)"
        )

    def with_columns(self, columns: Sequence[str] | None, owner: str) -> "Dataset":
        """The features in the order of `columns`, which are those of `owner`, if both are named."""
        if columns is None or self.columns is None or tuple(columns) == self.columns:
            return self
        own, wanted = ([column_key(name) for name in names] for names in (self.columns, columns))
        if sorted(own) != sorted(wanted):
            raise ValueError(
                f"{self.names[0]}: has the columns {listing(self.columns)}, "
                f"but {owner} has {listing(columns)}; name the features (--columns)"
            )
        order = [own.index(key) for key in wanted]
        return replace(self, sequences=tuple(s[:, order] for s in self), columns=tuple(columns))


def as_frames(values: Any, name: str) -> Float[np.ndarray, "frames features"]:
    """One sequence as a float matrix. A vector is one feature, and masked entries are missing."""
    try:
        frames = np.asarray(values)
        if frames.dtype.kind in "cmM":
            raise TypeError(f"its type is {frames.dtype}")
        if frames.dtype not in (np.float32, np.float64):
            frames = frames.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name}: is not an array of real numbers: {error}") from None
    if frames.ndim not in (1, 2):
        raise ValueError(f"{name}: must be frames by features, but its shape is {frames.shape}")
    if np.ma.is_masked(values):
        frames = np.where(values.mask, np.nan, frames)
    return frames[:, None] if frames.ndim == 1 else frames


def in_one_order(parts: Iterable[Dataset]) -> Iterator[Dataset]:
    """The parts, with their columns in the order of the first that names them."""
    columns, owner = None, ""
    for part in parts:
        if columns is None:
            columns, owner = part.columns, part.names[0]
        yield part.with_columns(columns, owner)


def concatenate(parts: Sequence[Dataset], settings: LoadSettings) -> Dataset:
    """One Dataset of all the parts, whose columns are matched by name."""
    parts = list(in_one_order(parts))
    named = next((part for part in parts if part.columns), None)
    names = tuple(name for part in parts for name in part.names)
    folders = tuple(name.rpartition("/")[0] or "." for name in names)
    return Dataset(
        tuple(frames for part in parts for frames in part),
        names,
        named.columns if named else None,
        tuple(times for part in parts for times in part.times or [None] * len(part)),
        settings,
        folders if settings.group_by_folder else None,
        tuple(inputs for part in parts for inputs in part.inputs or ()) or None,
    )
