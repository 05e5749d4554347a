"""The probabilistic acoustic tube.

A Markov chain switches voicing on and off, and the pitch drifts. A glottal pulse, whose open phase
is anticausal, repeats at that pitch and passes through a minimum-phase tract of six formants.
Breath passes through the same tract, and background noise is added. `program.py` draws all this;
`stages.py` inverts it; and `stretch.py` is its form for the shared samplers.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from sonorant.data.labels import Label
from sonorant.data.recording import Recording, as_recordings
from sonorant.inference.part import AbstractStagedModel, check_positive, from_spec
from sonorant.models.tube import stages, synthesis
from sonorant.models.tube.pitch import top_of_speech
from sonorant.models.tube.result import Analysis
from sonorant.models.tube.speakers import Speaker
from sonorant.models.tube.spectrum import CEILING
from sonorant.models.tube.timeline import FRAME_RATE, take
from sonorant.runtime.notices import listing

# The staged fit needs no NumPyro, so the modules that do are imported on use.
if TYPE_CHECKING:
    import pandas as pd

    from sonorant.inference.result import Fit
    from sonorant.models.tube.checking import Check
    from sonorant.models.tube.program import Frames

_PITCH_LIMITS = 30, 1500


@dataclass(frozen=True, eq=False, repr=False)
class TubeFit(Sequence[Analysis]):
    """What `sonorant.fit` returns for an `AcousticTube`: an `Analysis` for each recording.

    It is a sequence, so `fit[0]` is the first recording's analysis.

    Attributes:
        model: The model that was fitted.
        method: "staged", "nuts" or "guide".
        analyses: The staged fit of each recording.
        checks: After "nuts" or "guide", the run on one vowel or word of each recording. Its
            `table()` sets the sampled intervals beside the staged ones.
    """

    model: "AcousticTube"
    method: str
    analyses: tuple[Analysis, ...]
    checks: tuple["Check", ...] = ()

    def __getitem__(self, index: Any) -> Any:
        return self.analyses[index]

    def __len__(self) -> int:
        return len(self.analyses)

    def __repr__(self) -> str:
        seconds = sum(analysis.recording.duration for analysis in self)
        return f"TubeFit({self.method}, {len(self)} recordings, {seconds:.1f} s in all)"

    @property
    def speakers(self) -> dict[str, Speaker]:
        """What was learnt of each speaker, by name."""
        return {one.speaker.name: one.speaker for one in self if one.speaker}

    @property
    def converged(self) -> bool:
        """Whether every run of `nuts` or `guide` did. The stages take a fixed number of steps."""
        return all(check.fit.converged for check in self.checks if check.fit)

    @property
    def diagnostics(self) -> dict[str, Any]:
        """The diagnostics of the recording whose run went worst; empty for the staged fit."""
        fits = [check.fit for check in self.checks if check.fit]
        ranked = sorted(
            fits, key=lambda own: (not own.converged, own.diagnostics.get("r_hat") or 0)
        )
        return ranked[-1].diagnostics if ranked else {}

    @property
    def notices(self) -> list[str]:
        """What the runs of `nuts` or `guide` warned of, each after its recording's name."""
        runs = ((own.analysis.recording.name, own.fit) for own in self.checks)
        return [f"{name}: {notice}" for name, fit in runs if fit for notice in fit.notices]

    def _sampled(self, index: int) -> "Fit":
        if not self.checks or (fit := self.checks[index].fit) is None:
            raise ValueError(
                "only nuts and guide have parameters and draws; see fit[i].to_pandas()"
            )
        return fit

    @property
    def parameters(self) -> dict[str, np.ndarray]:
        """After "nuts" or "guide", `Fit.parameters` of the first recording's vowel or word."""
        return self._sampled(0).parameters

    def draws(self, count: int = 1000, seed: int = 0, *, index: int = 0) -> dict[str, np.ndarray]:
        """Get the posterior draws of one recording's vowel or word, after "nuts" or "guide".

        Args:
            count: As for `Fit.draws`.
            seed: Likewise.
            index: The recording's position.

        Returns:
            An array for each site, with leading axes (chains, draws). Among them are `f0`, `f1`,
                `f2` and `f3` in Hz and `open_quotient`, each with shape (chains, draws, frames).
        """
        return self._sampled(index).draws(count, seed)

    def table(self, level: float = 0.9, index: int = 0) -> "pd.DataFrame":
        """Summarise pitch and formants at each sampled frame, after "nuts" or "guide".

        Args:
            level: The probability that each interval holds.
            index: The recording's position.

        Returns:
            A row for each quantity at each frame, as in `Fit.table`.
        """
        return self._sampled(index).table(level)

    def summary(self) -> dict[str, Any]:
        """Describe the fit as its `summary.json` does.

        Returns:
            The model, the method, whether it converged, its sizes and any diagnostics.
        """
        about = {"model": self.model.name, "method": self.method, "converged": self.converged}
        sizes = {"sequences": len(self), "frames": sum(len(one.f0) for one in self)}
        return about | sizes | self.diagnostics

    def to_arviz(self, index: int = 0, draws: int = 1000, seed: int = 0) -> Any:
        """Export one recording's posterior for ArviZ.

        The staged fit knows only each frame's own intervals, so its draws are independent from
        frame to frame. After "nuts" or "guide", the draws are those of that run.

        Args:
            index: The recording's position.
            draws: How many draws to make from the staged fit. A long recording gets fewer.
            seed: The seed of those draws.

        Returns:
            An `xarray.DataTree`, in which pitch and formants have the axes (chain, draw, time).
        """
        from sonorant.models.tube import export

        if self.checks:
            return export.sampled_tree(self.checks[index])
        return export.staged_tree(self.analyses[index], draws, seed)

    def save(self, path: str | Path, *, overwrite: bool = False) -> None:
        """Write the fit, with its audio, to a folder that `sonorant.load_fit` opens.

        Args:
            path: The folder.
            overwrite: Whether to replace an earlier fit there.
        """
        from sonorant.models.tube.archives import write_analyses

        about = {"model": self.model.spec(), "method": self.method}
        write_analyses(Path(path), overwrite, about, self.summary(), self.analyses, self.checks)


def read_tube(path: Path) -> TubeFit:
    from sonorant.models.tube.archives import read_analyses

    description, analyses, checks = read_analyses(path)
    return TubeFit(from_spec(description["model"]), description["method"], analyses, checks)


class AcousticTube(AbstractStagedModel):
    """A voice as glottal pulses and breath through a vocal tract, heard over background noise.

    Fitting it gives pitch, voicing, formants and the glottal source every 10 ms, with 90%
    intervals. `sonorant.fit` takes audio for it as `sonorant.speech.analyze` does, and returns a
    `TubeFit`. The default method, "staged", analyses whole recordings. The methods "nuts" and
    "guide" start from that, and infer one vowel or word of each recording jointly.

    Besides the method's own settings, `sonorant.fit` takes those of `fit_in_stages`.

    Attributes:
        min_pitch: The lowest pitch to look for, in Hz; at least 30.
        max_pitch: The highest, in Hz; at most 1,500.

    Example:
        ```python
        import numpy as np
        import sonorant
        from scipy.signal import sawtooth
        from sonorant.models import AcousticTube

        buzz = sawtooth(2 * np.pi * 140 * np.arange(16000) / 16000)
        fit = sonorant.fit(AcousticTube(max_pitch=500), (buzz, 16000), pitch_only=True)
        print(np.nanmedian(fit[0].f0))  # 140 Hz
        ```

        ```py
        fit = sonorant.fit(AcousticTube(), "word.wav", "nuts", span=(0.42, 0.61))
        print(fit.converged, fit.checks[0].table())
        ```
    """

    name: ClassVar[str] = "acoustic-tube"
    methods: ClassVar[tuple[str, ...]] = ("staged", "nuts", "guide")
    min_pitch: float = 55.0
    max_pitch: float = 1200.0

    def __check_init__(self) -> None:
        check_positive("min_pitch", self.min_pitch)
        check_positive("max_pitch", self.max_pitch)
        least, most = _PITCH_LIMITS
        if not least <= self.min_pitch < self.max_pitch <= most:
            raise ValueError(
                f"the pitch range must rise and lie within {least} to {most} Hz, "
                f"but it is {self.min_pitch:g} to {self.max_pitch:g}"
            )

    @property
    def harmonics(self) -> int:
        """The number of harmonics that are modelled, which depends on the lowest pitch."""
        return stages.harmonic_count(self.min_pitch)

    def __call__(self, frames: "Frames") -> None:
        """Run the NumPyro program, whose site "samples" is 30 ms at 12 kHz around each time.

        Args:
            frames: A `sonorant.models.tube.program.Frames`, with the frames' times in seconds and
                any of their samples, voicing and polarity. Whatever is None is drawn.
        """
        from sonorant.models.tube import program

        highest = top_of_speech(self.min_pitch, self.max_pitch)
        program.tube(frames, self.min_pitch, highest, self.harmonics)

    def analyze(
        self,
        recordings: Sequence[Recording],
        pitch_only: bool = False,
        speakers: Sequence[Any] | None = None,
        vowels: Sequence[Sequence[Label]] | None = None,
    ) -> Iterator[Analysis]:
        """Run the staged fit lazily, so that a corpus need not fit in memory.

        `sonorant.speech.analyze` is the simpler way in. Memory stays small if each speaker's
        recordings are next to each other.

        Args:
            recordings: The recordings, as from `sonorant.data.recording.as_recordings`.
            pitch_only: Whether to stop after pitch and voicing.
            speakers: A name for each recording. By default each has a speaker of its own.
            vowels: For each recording, its labelled vowels as (start, end, phone) in seconds.

        Returns:
            An iterator over the recordings' analyses, in order.
        """
        for name, given in (("speakers", speakers), ("vowels", vowels)):
            if given is not None and (isinstance(given, str) or len(given) != len(recordings)):
                raise ValueError(f"{name} needs an entry for each of {len(recordings)} recordings")
        names = [one.name for one in recordings] if speakers is None else map(str, speakers)
        labels = [[Label(*label) for label in own] for own in vowels or [()] * len(recordings)]
        sources = list(map(stages.Source, recordings, names, labels))
        return stages.analyze(sources, float(self.min_pitch), float(self.max_pitch), pitch_only)

    def fit_in_stages(self, data: Any, method: str | None, seed: int, **settings: Any) -> TubeFit:
        """Fit the model. This is what `sonorant.fit` calls.

        Args:
            data: Audio files and folders, pairs (samples, rate), or arrays of samples.
            method: "staged" (the default), "nuts" or "guide".
            seed: The seed of "nuts" or "guide". The staged fit draws nothing.
            **settings: `rate`, `speakers` and `vowels`, as for `sonorant.speech.analyze`. "staged"
                also takes `pitch_only`. The other methods take their own settings; `span`, the
                start and end in seconds of the vowel or word, by default the loudest stretch of
                voice; and `frames`, the most frames to take from it, 20 by default and at most 39.

        Returns:
            An analysis of each recording, with any run of "nuts" or "guide".
        """
        method = method or self.methods[0]
        if method not in self.methods:
            raise ValueError(
                f"AcousticTube cannot be fitted by {method!r}; use {listing(self.methods)}"
            )
        common, own = ["rate", "speakers", "vowels"], ["pitch_only"]
        if method != "staged":
            from sonorant.models.tube.checking import METHODS, Checker

            own = ["span", "frames", *(field.name for field in dataclasses.fields(METHODS[method]))]
        if unknown := [name for name in settings if name not in common + own]:
            known = listing(common + own, 20)
            raise ValueError(f"{method} has no setting {unknown[0]!r}; it has {known}")
        rate, speakers, vowels = (settings.pop(name, None) for name in common)
        checker = None if method == "staged" else Checker.of(method, **settings)
        pitch_only = settings.get("pitch_only", False)
        analyses = tuple(self.analyze(as_recordings(data, rate), pitch_only, speakers, vowels))
        checks = tuple(checker.check(one, seed) for one in analyses) if checker else ()
        return TubeFit(self, method, analyses, checks)

    def sample(
        self, seconds: float = 2.0, seed: int = 0
    ) -> tuple[np.ndarray, int, dict[str, np.ndarray]]:
        """Draw babble from the prior, to hear what the model expects of a voice.

        Args:
            seconds: Its duration, which is rounded up to 10 ms.
            seed: The seed of the draw.

        Returns:
            The samples, their rate in Hz, and the values of the program's sites. Among those are
                `f0` and `voiced` with shape (frames,), and `formants` with shape (frames, 6).
        """
        from sonorant.models.tube import program

        check_positive("seconds", seconds)
        count = int(np.ceil(seconds * FRAME_RATE))
        with jax.enable_x64(False):
            drawn = _draw(
                self, jax.random.key(seed), program.Frames(jnp.arange(count) / FRAME_RATE)
            )
        sites = {name: np.asarray(values)[0] for name, values in drawn.items()}
        f0, voiced = sites["f0"], sites["voiced"]
        carrier, sign = synthesis.running_carrier(f0, voiced), 2 * sites["positive"] - 1
        bins = np.searchsorted(program.FRAME_FREQUENCIES[:-1], synthesis.NOISE_FREQUENCIES)

        def frames_at(i: np.ndarray) -> np.ndarray:
            top = np.float32(CEILING) * voiced[i]
            ideal = synthesis.parametric(sites["parameters"][i], f0[i], f0[i], top, self.harmonics)
            voice = synthesis.harmonic_frames(take(carrier, i), ideal)
            return sign * voice + synthesis.noise_frames(
                i, sites["noise_spectrum"][i][:, bins], seed
            )

        samples = synthesis.overlap_add(frames_at, count)
        return 0.5 * samples / abs(samples).max(), synthesis.RATE, sites


@eqx.filter_jit
def _draw(model: AcousticTube, key: PRNGKeyArray, frames: "Frames") -> dict[str, Array]:
    from numpyro.infer import Predictive

    return Predictive(model, num_samples=1)(key, frames)
