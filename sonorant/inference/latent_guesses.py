"""First guesses at the path of a continuous state."""

import numpy as np
from jaxtyping import Bool, Float, Int

from sonorant.data.batch import Batch
from sonorant.inference.guesses import ranks_by_size

type Frames = Float[np.ndarray, "frames features"]
type Path = Float[np.ndarray, "frames size"]

# The numbers in a window of the past or the future, and the frames from which their map is learnt.
_MOST_WINDOW_VALUES, _MOST_FRAMES = 160, 20_000
_RIDGE = 1e-6


def filled_frames(batch: Batch) -> Frames:
    """The batch's frames end to end, with gaps interpolated."""
    frames = np.array(batch.values[np.asarray(batch.valid)], float)
    for channel in frames.T:
        seen = np.flatnonzero(~np.isnan(channel))
        if len(seen) < len(channel):
            channel[:] = np.interp(np.arange(len(channel)), seen, channel[seen]) if len(seen) else 0
    return frames


def _follows(batch: Batch) -> Bool[np.ndarray, " frames"]:
    return ~np.asarray(batch.starts)[np.asarray(batch.valid)]


def _whitened(frames: Frames, size: int) -> Path:
    variances, directions = np.linalg.eigh(frames.T @ frames / len(frames))
    return frames @ directions[:, ::-1][:, :size] / np.sqrt(abs(variances[::-1][:size]) + 1e-6)


def _regression(inputs: Frames, outputs: Frames) -> np.ndarray:
    gram = inputs.T @ inputs
    return np.linalg.solve(
        gram + _RIDGE * (len(inputs) + 1) * np.eye(len(gram)), inputs.T @ outputs
    )


def principal_path(batch: Batch, size: int) -> Path:
    """The frames' whitened principal components. With too few channels, delayed copies join in."""
    copies, follows = [filled_frames(batch)], _follows(batch)
    while len(copies) * copies[0].shape[1] < size:
        copies.append(np.where(follows[:, None], np.roll(copies[-1], 1, 0), copies[-1]))
    return _whitened(np.hstack(copies), size)


def predictive_path(batch: Batch, size: int, horizon: int) -> Path | None:
    """What the last `horizon` frames say of the next ones, by subspace identification (Van
    Overschee & De Moor, 1994). It finds trends and slow cycles that noise hides from single steps.

    It is None if the sequences are too short for such windows.
    """
    frames, follows = filled_frames(batch), _follows(batch)
    channels = min(frames.shape[1], size, _MOST_WINDOW_VALUES // 2)
    frames = frames @ np.linalg.eigh(frames.T @ frames)[1][:, -channels:]
    stride = -(-horizon * channels // _MOST_WINDOW_VALUES)
    lags, sequence = np.arange(0, horizon, stride), np.cumsum(~follows)
    now = np.arange(len(frames))
    first = np.searchsorted(sequence, sequence)
    last = np.searchsorted(sequence, sequence, "right") - 1
    has_past, has_future = now - lags[-1] >= first, now + lags[-1] < last
    whole = np.flatnonzero(has_past & has_future)
    if len(lags) * channels < size or len(whole) < 5 * len(lags) * channels:
        return None
    whole = whole[:: 1 + len(whole) // _MOST_FRAMES]

    def window(offsets: np.ndarray, at: np.ndarray) -> np.ndarray:
        places = np.clip(at[:, None] + offsets, first[at, None], last[at, None])
        return frames[places].reshape(len(at), -1)

    def mapped(offsets: np.ndarray, weights: np.ndarray) -> Path:
        parts = np.array_split(now, 1 + len(now) // _MOST_FRAMES)
        return np.vstack([window(offsets, part) @ weights for part in parts])

    past, future = window(-lags, whole), window(lags, whole)
    forwards = _regression(past, future)
    predicted = past @ forwards
    weights = forwards @ np.linalg.eigh(predicted.T @ predicted)[1][:, -size:]
    # A sequence's first frames have no past, so their future stands in for it.
    backwards = _regression(future, past @ weights)
    path = np.where(has_past[:, None], mapped(-lags, weights), mapped(lags, backwards))
    return _whitened(path, size)


def path_by_regime(batch: Batch, size: int, regimes: Int[np.ndarray, " frames"]) -> Path:
    """Each regime's own principal components, in coordinates that join up where regimes switch."""
    frames, follows = filled_frames(batch), _follows(batch)
    # The largest regime comes first, and its coordinates are kept.
    regimes = ranks_by_size(np.bincount(regimes))[regimes]
    count, stays = regimes.max() + 1, follows & (regimes == np.roll(regimes, 1))
    own = np.ones((len(frames), size + 1))
    earlier = np.ones_like(own)
    for regime in range(count):
        members = regimes == regime
        own[members, :size] = _whitened(frames[members] - frames[members].mean(0), size)
        steps = np.flatnonzero(members & stays)
        earlier[members, :size] = own[members] @ _regression(own[steps], own[steps - 1, :size])
    # At a switch, both regimes have a view of the frame before it.
    switches = np.flatnonzero(follows & ~stays)
    mismatch = np.zeros((len(switches), count, size + 1))
    mismatch[np.arange(len(switches)), regimes[switches]] = earlier[switches]
    mismatch[np.arange(len(switches)), regimes[switches - 1]] = -own[switches - 1]
    maps = np.tile(np.eye(size + 1, size), (count, 1, 1))
    free = mismatch[:, 1:].reshape(len(switches), (count - 1) * (size + 1))
    errors = np.einsum("tki,kij->tj", mismatch, maps)
    # A regime with few switches stays near its own coordinates.
    change = np.linalg.solve(free.T @ free + 0.1 * np.eye(free.shape[1]), free.T @ errors)
    maps[1:] -= change.reshape(-1, size + 1, size)
    path = np.zeros((len(frames), size))
    for regime, matrix in enumerate(maps):
        path[regimes == regime] = own[regimes == regime] @ matrix
    return _whitened(path - path.mean(0), size)


def belief_around(rng: np.random.Generator, batch: Batch, path: Path) -> dict[str, np.ndarray]:
    """Some doubt keeps the first noise estimates from zero, where EM would barely move."""
    valid, size = np.asarray(batch.valid), path.shape[1]
    steps = np.diff(path, axis=0)[_follows(batch)[1:]]
    doubt = np.clip(np.median(steps**2, 0) / 8, 1e-10, 0.1) if len(steps) else np.full(size, 0.1)
    latent = np.zeros((*valid.shape, size), batch.values.dtype)
    latent[valid] = path + 0.1 * np.sqrt(doubt) * rng.normal(size=path.shape)
    covariances = np.broadcast_to(np.diag(doubt).astype(latent.dtype), (*latent.shape, size))
    return {"latent": latent, "covariances": covariances, "cross": np.zeros_like(covariances)}


def guess_latent(rng: np.random.Generator, batch: Batch, size: int) -> dict[str, np.ndarray]:
    return belief_around(rng, batch, principal_path(batch, size))
