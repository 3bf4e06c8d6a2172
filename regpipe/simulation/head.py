"""A healthy head in ICBM space, its intensities, and random textures."""

from dataclasses import dataclass
from functools import cache
from typing import Self

import numpy as np
from scipy.ndimage import distance_transform_edt

from regpipe.core.filters import smooth_volume
from regpipe.core.grid import Grid
from regpipe.core.resampling import resample_volume
from regpipe.core.volume import Volume
from regpipe.io import icbm

TISSUE_INTENSITIES = {
    "flair": (0.25, 1.25, 1.8, 1.6, 1.3),
    "t1": (0.25, 0.7, 0.75, 0.7, 0.5),
    "t1ce": (0.25, 0.75, 0.75, 1.7, 0.55),
    "t2": (3.0, 1.45, 2.0, 1.7, 2.6),
}
"""By contrast: CSF, gray matter, edema, the enhancing rim and necrosis, with white matter at 1."""


@dataclass(frozen=True)
class FlairContrast:
    """One FLAIR protocol's intensities, with white matter at 1."""

    csf: float
    gray: float
    lesion: float
    scalp: float

    @classmethod
    def draw_random(cls, rng: np.random.Generator) -> Self:
        return cls(rng.uniform(0.1, 0.3), rng.uniform(1.2, 1.45), rng.uniform(1.8, 2.3), rng.uniform(1.0, 1.8))


@cache
def get_template_depth() -> Volume:
    """Millimeters below the brain's surface; negative outside it."""
    return compute_depth(icbm.load_brain_mask())


def compute_depth(mask: Volume) -> Volume:
    """Millimeters below a mask's smoothed surface; negative outside it."""
    step = max(2, mask.grid.spacing.max())
    coarse = smooth_volume(mask, 2, mask.grid.with_spacing(step))
    inside = coarse.data > 0.5
    inner, outer = (distance_transform_edt(region, step) - step / 2 for region in (inside, ~inside))
    return resample_volume(smooth_volume(coarse.with_data(np.where(inside, inner, -outer)), 2), mask.grid)


def compute_distances(index: np.ndarray, grid: Grid) -> np.ndarray:
    """Each voxel's distance in mm from a position that is given as array indices."""
    axes = zip(np.ogrid[tuple(map(slice, grid.shape))], index, grid.spacing, strict=True)
    return np.sqrt(sum((((axis - position) * step) ** 2).astype(np.float32) for axis, position, step in axes))


def render_flair(contrast: FlairContrast) -> Volume:
    """The brain, inside a dark skull and a bright scalp."""
    gray, white = icbm.load_gray_matter().data, icbm.load_white_matter().data
    brain = contrast.gray * gray + white + contrast.csf * (1 - gray - white).clip(0)
    levels = [contrast.csf, 0.1, 0.1, contrast.scalp, contrast.scalp, 0]
    shells = np.interp(-get_template_depth().data, [0, 3, 7, 9, 13, 15], levels)
    return icbm.load_brain_mask().with_data(np.where(icbm.load_brain_mask().data, brain, shells.astype(np.float32)))


def draw_texture(rng: np.random.Generator, grid: Grid, scale_mm: float) -> np.ndarray:
    """Smooth noise of zero mean and unit standard deviation."""
    coarse = grid.with_spacing(np.maximum(scale_mm / 2, grid.spacing))
    noise = Volume(rng.standard_normal(coarse.shape, np.float32), coarse)
    texture = resample_volume(smooth_volume(noise, scale_mm / 2), grid).data
    return (texture - texture.mean()) / texture.std()


def draw_vector_field(rng: np.random.Generator, grid: Grid, scale_mm: float) -> np.ndarray:
    """(3, *grid.shape): a `draw_texture` for each axis."""
    return np.stack([draw_texture(rng, grid, scale_mm) for _ in range(3)])
