"""The vectors of speakers, subjects or devices, with their uncertainty."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from sonorant.data.formats.writers import as_text, write_csv
from sonorant.runtime.destinations import check_files_free


class IVectors(NamedTuple):
    """The posterior of each group's vector, whose prior is the standard normal.

    Attributes:
        names: The name of each group.
        means: Shape (groups, rank).
        covariances: Shape (groups, rank, rank).
    """

    names: tuple[str, ...]
    means: Float[np.ndarray, "groups rank"]
    covariances: Float[np.ndarray, "groups rank rank"]

    def save(self, path: str | Path, *, overwrite: bool = False) -> None:
        """Write a CSV table of `group`, the means `w0`, `w1`... and their deviations `w0_sd`...

        Args:
            path: The file to write.
            overwrite: Whether to replace a file that exists.
        """
        check_files_free([Path(path)], overwrite)
        axes = [f"w{axis}" for axis in range(self.means.shape[1])]
        numbers = np.hstack([self.means, np.sqrt(self.covariances.diagonal(0, 1, 2))]).tolist()
        rows = ([as_text(name), *row] for name, row in zip(self.names, numbers, strict=True))
        write_csv(Path(path), ["group", *axes, *(f"{axis}_sd" for axis in axes)], rows)
