"""The input of every registration method."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import cached_property
from hashlib import sha256

import numpy as np

from regpipe.core.cache import MemoryCache
from regpipe.core.grid import Grid

MARGIN_MM = 6
"""The margin between the brains and the boundary of a stack's grid."""
CSF_Z_THRESHOLD = -1.3
"""The z-score below which normal-appearing voxels count as CSF, which is dark on FLAIR and T1."""

type ContrastImages = dict[int, np.ndarray]
"""By scan index, a z-scored image on the stack's grid, NaN outside its field of view."""


@dataclass(frozen=True, eq=False)
class ImageStack:
    """Linearly aligned scans on one isotropic, near-RAS grid around their brains. Arrays are (scans, *grid.shape).

    Attributes:
        images: The primary contrast, z-scored over normal-appearing tissue, and 0 outside the brain.
        brain_masks: Include the tumors.
        tumor_masks: Empty for a scan without a tumor mask.
        unmasked_indices: The scans without a tumor mask, in which the solver detects non-correspondence.
        secondary_images: Further contrasts for the solver, by name.
        compares_primary: False if the solver compares only `secondary_images`.
        has_bright_csf: Whether `images` are T2-weighted, which reverses the sign of `CSF_Z_THRESHOLD`.
        cache: Shared with the stacks of a subject's other groups, for `memoize`.
    """

    grid: Grid
    images: np.ndarray
    brain_masks: np.ndarray
    tumor_masks: np.ndarray
    unmasked_indices: tuple[int, ...] = ()
    secondary_images: dict[str, ContrastImages] = field(default_factory=dict)
    compares_primary: bool = True
    has_bright_csf: bool = False
    cache: MemoryCache | None = None

    def memoize[Value](self, scan: int, key: Hashable, compute: Callable[[], Value]) -> Value:
        """`compute()`, which may depend only on `key`, the grid and the arrays of `scan`."""
        return self.cache.get_value((self._digests[scan], key), compute) if self.cache else compute()

    @cached_property
    def _digests(self) -> list[bytes]:
        """By content, because a scan without a tumor mask gets one that depends on its group."""
        digests = []
        for scan, image in enumerate(self.images):
            secondary = {name: images[scan] for name, images in self.secondary_images.items() if scan in images}
            digest = sha256(repr((self.grid.shape, self.has_bright_csf, *secondary)).encode())
            masks = (np.packbits(masks[scan]) for masks in (self.brain_masks, self.tumor_masks))
            for array in (self.grid.affine, image, *masks, *secondary.values()):
                digest.update(np.ascontiguousarray(array).data)
            digests.append(digest.digest())
        return digests
