"""The instants at which the glottis closes: the likeliest train among the residual's peaks."""

import numpy as np
from jaxtyping import Float

from sonorant.data.recording import Recording
from sonorant.models.tube.pulses import HOP, residuals
from sonorant.models.tube.spectrum import RATE
from sonorant.models.tube.timeline import FRAME_RATE, Timeline

# In seconds: two blurs of the residual, for sharp closures and for breathy ones, and how far the
# second lags. Each is judged against its level over the last.
_SHARP, _SOFT, _SOFT_LAG, _LEVEL_SPAN = 0.0002, 0.0007, 0.0006, 0.012
# In seconds: the nearest that two candidates lie, and the longest period.
_CLOSEST, _LONGEST = 0.0006, 0.025
# The scale of a period's log ratio to the pitch's, and what it costs to begin a train.
_JITTER, _COST_OF_A_START = 0.07, 5.0
# A peak gains its height less the first, which the odds of a voice lower by up to the second.
_USUAL_HEIGHT, _TRUST_IN_VOICING = 2.4, 3.0


def _peaks(residual: np.ndarray, voiced: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Places, in samples, and heights over the level around."""
    from scipy.fft import next_fast_len
    from scipy.ndimage import gaussian_filter1d, uniform_filter1d
    from scipy.signal import find_peaks, hilbert

    def relative(blur: float) -> np.ndarray:
        blurred = gaussian_filter1d(residual - drift, blur * RATE)
        level = np.sqrt(uniform_filter1d(blurred**2, round(_LEVEL_SPAN * RATE)).clip(0))
        return blurred / (level + 1e-3 * level.max() + 1e-30)

    drift = gaussian_filter1d(residual, HOP / 2)
    both = (relative(_SHARP) + np.roll(relative(_SOFT), -round(_SOFT_LAG * RATE))) / 1.8
    # Polarity and the microphone turn every pulse by one angle, which its strongest parts show.
    analytic = hilbert(both, next_fast_len(len(both)))[: len(both)]
    clear = analytic.reshape(-1, HOP)[voiced]
    pulses = (analytic * np.exp(-1j * np.angle((clear * abs(clear) ** 2).sum()))).real
    places = find_peaks(pulses, 0.3, distance=round(_CLOSEST * RATE))[0]
    before, heights, after = (pulses[places + side] for side in (-1, 0, 1))
    return places + (after - before) / (2 * (2 * heights - before - after) + 1e-12), heights


def likeliest_train(
    times: np.ndarray, gains: np.ndarray, periods: np.ndarray, jitters: np.ndarray
) -> np.ndarray:
    """The candidates whose gains, less the cost of each interval and each start, are greatest."""
    totals, earlier = np.zeros(len(times) + 1), np.full(len(times), -1)
    # The best candidate to end on among the first i, with -1 for none, whose total is zero.
    best = np.full(len(times) + 1, -1)
    firsts = np.searchsorted(times, times - np.minimum(periods * (1.5 + 4 * jitters), _LONGEST))
    lasts = np.searchsorted(times, times - periods * 0.6 / (1 + jitters))
    for index, (first, last) in enumerate(zip(firsts, lasts, strict=True)):
        earlier[index], total = best[last], totals[best[last]] - _COST_OF_A_START
        if first < last:
            strays = np.log((times[index] - times[first:last]) / periods[index]) / jitters[index]
            options = totals[first:last] - 1.5 * np.log1p(strays**2 / 2)
            if options.max() > total:
                earlier[index], total = first + options.argmax(), options.max()
        totals[index] = total + gains[index]
        best[index + 1] = index if totals[index] > totals[best[index]] else best[index]
    train = [best[-1]]
    while train[-1] >= 0:
        train.append(earlier[train[-1]])
    return np.array(train[-2::-1], int)


def find_closures(
    recording: Recording, f0: np.ndarray, voicing: np.ndarray
) -> Float[np.ndarray, " closures"]:
    """In seconds. `voicing` is each frame's probability of a voice, with or without a pitch."""
    from scipy.ndimage import maximum_filter1d

    voiced, frames = np.isfinite(f0), np.arange(len(f0))
    if not (voicing > 0.5).any():
        return np.zeros(0)
    timeline = Timeline([recording], RATE)
    residual = residuals(timeline.signal, frames + timeline.spans[0].start, 1e-3).ravel()
    places, heights = _peaks(residual, voicing > 0.5)
    times = (places - HOP // 2) / RATE
    near = np.interp(times * FRAME_RATE, frames, maximum_filter1d(voicing, 3))
    kept = (near > 0.02) & (times >= 0) & (times < recording.duration)
    times, heights, near = times[kept], heights[kept], near[kept]
    periods = np.full(len(times), 0.012)
    if voiced.any():
        periods = 1 / np.interp(times * FRAME_RATE, frames[voiced], f0[voiced])
        periods = 1 / np.interp((times - periods / 2) * FRAME_RATE, frames[voiced], f0[voiced])
    # Beyond the pitch track, periods are known only roughly.
    jitters = _JITTER * (4 - 3 * np.interp((times - periods / 2) * FRAME_RATE, frames, voiced))
    here = np.interp(times * FRAME_RATE, frames, voicing)
    gains = heights - _USUAL_HEIGHT + _TRUST_IN_VOICING * (near + here) / 2
    return times[likeliest_train(times, gains, periods, jitters)]
