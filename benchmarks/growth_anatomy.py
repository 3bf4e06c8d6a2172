"""The anatomies in which the growth benchmark simulates a tumor's growth."""

import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import case_model
import numpy as np
from scipy import ndimage

from regpipe.core.affine import build_affine
from regpipe.core.filters import smooth_volume, upsample_volume
from regpipe.core.grid import Grid
from regpipe.core.volume import Volume

SHARED = Path(os.environ.get("REGPIPE_SHARED", "../shared"))
GRID = Grid(case_model.SHAPE, np.eye(4))  # as in make_cases.py, the array's axes run along R, A and S
CONTROL_GRID = Grid(tuple(size // 2 for size in GRID.shape), build_affine(2))
MIDLINE_INDEX = GRID.shape[0] // 2  # the scans lie upright in an atlas, and are centered

# A BraTS case with its own tumor, or with a synthetic one of this radius in mm.
ANATOMIES = {
    "design": (("01476", None), ("01481", None), ("01485", None), ("01476", 14), ("01485", 30)),
    "held-out": (("01477", None), ("01479", None), ("01477", 16), ("01479", 21)),
}

_MAX_CSF_INTENSITY = 0.55  # of the brain's median
_NOISE_GRID = GRID.with_spacing(4)


@dataclass(frozen=True, eq=False)
class Anatomy:
    """Arrays on `GRID`. `image` is a skull-stripped FLAIR, divided by its median."""

    name: str
    image: np.ndarray
    brain: np.ndarray
    tumor: np.ndarray

    @cached_property
    def csf(self) -> np.ndarray:
        return self.brain & ~self.tumor & (self.image < _MAX_CSF_INTENSITY)

    @cached_property
    def depth_mm(self) -> np.ndarray:
        return ndimage.distance_transform_edt(self.brain).astype(np.float32)

    @cached_property
    def tumor_distance_mm(self) -> np.ndarray:
        return ndimage.distance_transform_edt(~self.tumor).astype(np.float32)

    def paint_lesion(self, lesion: np.ndarray) -> np.ndarray:
        """The image, brightened in `lesion`."""
        contrast = (max(np.median(self.image[self.tumor]), 1.4) - self.image).clip(0)
        return self.image + 0.85 * contrast * smooth_volume(Volume(lesion, GRID), 1).data


def draw_smooth_noise(rng: np.random.Generator, sigma_mm: float, grid: Grid = GRID) -> np.ndarray:
    """A faster `case_model.draw_smooth_noise`."""
    noise = ndimage.gaussian_filter(rng.standard_normal(_NOISE_GRID.shape, np.float32), sigma_mm / 4, mode="wrap")
    return upsample_volume(Volume(noise / noise.std(), _NOISE_GRID), grid).data


def load_anatomy(subject: str, radius_mm: int | None) -> Anatomy:
    """With a `radius_mm`, the healthier hemisphere is mirrored, and gets an irregular tumor at a random site."""
    directory = SHARED / "data" / "glioma" / subject
    image, tumor = case_model.load_anatomy(directory / "flair.nii.gz", directory / "seg.nii.gz")
    if radius_mm:
        is_left_healthy = tumor[:MIDLINE_INDEX].sum() < tumor[MIDLINE_INDEX:].sum()
        hemisphere = (image if is_left_healthy else image[::-1])[:MIDLINE_INDEX]
        image = np.concatenate([hemisphere, hemisphere[::-1]])
    brain, image = ndimage.binary_fill_holes(image > 0), ndimage.gaussian_filter(image, 0.5)
    if not radius_mm:
        return Anatomy(subject, image, brain, tumor)

    rng, points = np.random.default_rng([int(subject), radius_mm]), GRID.get_points(np.float32)
    is_deep = smooth_volume(Volume(brain, GRID), 10).data > 0.97
    center = rng.choice(points[:, is_deep & (abs(points[0] - MIDLINE_INDEX) > radius_mm)], axis=1)
    distance_mm = np.linalg.norm(points - center.reshape(3, 1, 1, 1), axis=0) * np.exp(0.15 * draw_smooth_noise(rng, 8))
    tumor = (distance_mm < radius_mm) & (smooth_volume(Volume(image, GRID), 1.5).data > _MAX_CSF_INTENSITY) & brain
    image = Anatomy(subject, image, brain, tumor).paint_lesion(tumor)
    return Anatomy(f"{subject}, {radius_mm} mm", image, brain, tumor)
