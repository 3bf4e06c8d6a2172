"""Block matching between two rigidly aligned scans, which tests for the same subject and contrast.

Mass effect lowers the whole-brain correlation as much as a change of subject does. But small blocks of the same
brain still match after a local translation, and another subject's sulci do not.
"""

from itertools import product

import numpy as np

from regpipe.core.affine import build_affine
from regpipe.core.intensity import correlate_rows
from regpipe.core.sampling import sample_on_grid
from regpipe.core.volume import Volume

_BLOCK_SIZE = 6
_SHIFTS_IN_VOXELS = np.arange(-3, 4) / 2


def compute_block_correlation(fixed: Volume, moving: Volume, affine: np.ndarray) -> float:
    """Return the median, over blocks, of the best correlation under small translations; 0 without overlap.

    Both volumes hold local contrast on isotropic voxels, NaN where masked. `affine` maps fixed to moving RAS points.
    """
    block_counts = -(-np.array(fixed.grid.shape) // _BLOCK_SIZE)
    grid = fixed.grid.crop(tuple(slice(0, block_count * _BLOCK_SIZE) for block_count in block_counts))

    def sample_blocks(volume: Volume, to_volume: np.ndarray) -> np.ndarray:
        values = sample_on_grid(volume, to_volume, grid).reshape(np.c_[block_counts, [_BLOCK_SIZE] * 3].ravel())
        return values.transpose(0, 2, 4, 1, 3, 5).reshape(-1, _BLOCK_SIZE**3)

    fixed_blocks = sample_blocks(fixed, np.eye(4))
    is_inside = np.isfinite(fixed_blocks).mean(axis=1) > 0.6
    fixed_blocks, maxima = fixed_blocks[is_inside], np.full(is_inside.sum(), np.nan)
    for shift in product(_SHIFTS_IN_VOXELS * grid.spacing[0], repeat=3):
        moving_blocks = sample_blocks(moving, affine @ build_affine(shift=shift))[is_inside]
        is_valid = np.isfinite(fixed_blocks + moving_blocks)
        correlations = correlate_rows(np.where(is_valid, fixed_blocks, 0), np.where(is_valid, moving_blocks, 0))
        maxima = np.fmax(maxima, np.where(is_valid.mean(axis=1) > 0.5, correlations, np.nan))
    return float(np.nanmedian(maxima)) if np.isfinite(maxima).any() else 0.0
