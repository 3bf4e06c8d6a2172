"""A FLAIR-like head with a known brain mask and template affine, built with scipy from the template's tissue maps."""

from dataclasses import dataclass
from functools import cache

import numpy as np
from scipy import ndimage
from scipy.spatial.transform import Rotation

from regpipe.core.affine import apply_affine
from regpipe.core.filters import smooth_volume
from regpipe.core.grid import RAS_AFFINE, Grid
from regpipe.core.resampling import resample_volume
from regpipe.core.volume import Volume
from regpipe.io import icbm

OFFSET = np.array([310.0, -240.0, 520.0])


@dataclass(frozen=True)
class Head:
    image: Volume
    brain_mask: Volume
    template_affine: np.ndarray

    @property
    def skull_stripped(self):
        return self.image.with_data(self.image.data * self.brain_mask.data)

    def build_ball(self, template_point, radius_mm):
        center = apply_affine(self.template_affine, template_point)
        distances = np.linalg.norm(self.image.grid.get_points().T - center, axis=-1).T
        return self.brain_mask.with_data((distances < radius_mm) & self.brain_mask.data)

    def compute_error_mm(self, template_affine):
        mask = icbm.load_brain_mask()
        points = apply_affine(mask.grid.affine, 8 * np.array(np.nonzero(mask.data[::8, ::8, ::8])))
        return np.linalg.norm(apply_affine(template_affine - self.template_affine, points), axis=0).mean()


def build_rotation_matrix(degrees):
    return Rotation.from_rotvec(degrees, degrees=True).as_matrix()


@cache
def build_head(degrees=(8, -5, 10), scales=(0.88, 0.95, 0.9), warp_mm=0):
    """On an oblique, left-handed grid of thick slices, far from the origin. `warp_mm` adds a smooth warp."""
    template_affine = np.eye(4)
    template_affine[:3, :3] = build_rotation_matrix(degrees) @ np.diag(scales)
    template_affine[:3, 3] = OFFSET - template_affine[:3, :3] @ (0, -20, 5)
    shape, affine = (52, 116, 104), np.eye(4)
    affine[:3, :3] = build_rotation_matrix((-6, 4, 7)) @ [[0, 0, 1.9], [0, 2, 0], [3.6, 0, 0]]
    affine[:3, 3] = OFFSET - affine[:3, :3] @ np.array(shape) / 2
    grid = Grid(shape, affine)

    points = apply_affine(np.linalg.inv(template_affine), grid.get_points())
    indices = apply_affine(icbm.load_brain_mask().grid.inverse, points + warp_mm * np.sin(points[[1, 2, 0]] / 18))
    gray, white, brain_fraction = (
        ndimage.map_coordinates(volume.data, indices, np.float32, order=1)
        for volume in (icbm.load_gray_matter(), icbm.load_white_matter(), icbm.load_brain_mask())
    )
    brain = brain_fraction >= 0.5
    distance_mm = ndimage.distance_transform_edt(~brain, grid.spacing)
    skull_and_scalp = np.interp(distance_mm, [0, 4, 5, 7, 9, 14, 16], [15, 10, 50, 10, 130, 110, 0])
    noiseless = np.where(brain, 30 + 80 * gray + 55 * white, skull_and_scalp)
    noise = np.random.default_rng(0).normal(0, 3, (2, *shape))
    image = np.hypot(noiseless + noise[0], noise[1]).astype(np.float32)
    image.setflags(write=False)
    return Head(Volume(image, grid), Volume(brain, grid), template_affine)


def build_bias_field(grid):
    """A smooth gain of about 0.6 to 1.6 across the brain."""
    x, y, z = (grid.get_points().T - OFFSET).T
    return np.exp(x / 200 + 0.15 * np.sin(y / 40) + (z / 160) ** 2).astype(np.float32)


def resample_to_coronal(volume):
    """Coronal slices of 5 mm on an axis-aligned grid."""
    grid = Grid((2, 2, 2), RAS_AFFINE).enclose_points(volume.grid.get_corners())
    return smooth_volume(resample_volume(volume, grid.with_spacing(2)), (0.5, 1.5, 0.5), grid.with_spacing((2, 5, 2)))


def standardize_image(image, mask):
    values = image.data[mask]
    return image.with_data((image.data - values.mean()) / values.std() * mask)


def compute_dice(first, second):
    return 2 * (first & second).sum() / (first.sum() + second.sum())
