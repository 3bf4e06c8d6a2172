"""The baselines' input preparation and template construction. No external tool runs here."""

from dataclasses import dataclass, field

import numpy as np
import pytest
from scipy.ndimage import shift

from regpipe.core.affine import build_affine
from regpipe.core.grid import RAS_AFFINE, Grid
from regpipe.data.stack import ImageStack
from regpipe.io.images.reader import read_image
from regpipe.registration.baselines.inputs import prepare_images
from regpipe.registration.baselines.template import FIXED, MOVING, TemplateBuilder

GRID = Grid((30, 36, 40), build_affine(2) @ RAS_AFFINE)
OFFSETS = np.indices(GRID.shape, np.float32) - np.reshape([14, 18, 21], (3, 1, 1, 1)).astype(np.float32)


def build_stack(images, brain_mask, grid=GRID):
    z_scores = [(image - image[brain_mask].mean()) / image[brain_mask].std() * brain_mask for image in images]
    brain_masks = np.array([brain_mask] * len(images))
    return ImageStack(grid, np.array(z_scores, np.float32), brain_masks, np.zeros_like(brain_masks))


def test_prepared_images_have_zero_background_and_one_bias_field():
    texture, brain_mask = np.random.default_rng(0).uniform(0, 1, GRID.shape), np.linalg.norm(OFFSETS, axis=0) < 12
    images = [texture * (1 + slope * OFFSETS[1]) for slope in (-0.01, 0.01)]
    inputs, _ = prepare_images(build_stack(images, brain_mask, GRID.transform(build_affine(2.5))), 1)
    assert all(masked.image.min() == 0 and not masked.image[~brain_mask].any() for masked in inputs)
    anterior = brain_mask & (OFFSETS[1] > 4)
    assert inputs[1].image[anterior].mean() / inputs[0].image[anterior].mean() < 1.03  # 1.15 in the input


@dataclass(frozen=True)
class CentroidAligner(TemplateBuilder):
    """Estimates translations, and records each template's centroid."""

    template_centroids: list = field(default_factory=list)

    def register_pair(self, work_directory, grid):
        volumes = (read_image(work_directory / name) for name in (FIXED, MOVING))
        fixed, moving = (
            np.tensordot(volume.grid.get_points(), volume.data, 3) / volume.data.sum() for volume in volumes
        )
        self.template_centroids.append(fixed)
        return np.broadcast_to((moving - fixed).reshape(3, 1, 1, 1), (3, *grid.shape)).astype(np.float32)


@pytest.mark.parametrize(("initial_template", "pair_count"), [("first", 5), ("middle", 5), ("mean", 6)])
def test_template_converges_to_the_mean_position(initial_template, pair_count):
    blob, center = np.exp(-(OFFSETS**2).sum(axis=0) / 20), np.array([[42.0], [36], [28]])
    images = [shift(blob, (0, 0, translation), order=0) for translation in (-3, 1, 2)]
    builder = CentroidAligner(initial_template=initial_template, iteration_count=2)
    fields = [deformation.forward for deformation in builder(build_stack(images, np.ones(GRID.shape, bool)))]
    assert len(builder.template_centroids) == pair_count
    assert builder.template_centroids[-1] == pytest.approx(center.ravel(), abs=0.05)
    assert abs(sum(forward.vectors for forward in fields)).max() < 0.01
    assert np.all(np.diff([forward(center)[0, 0] for forward in fields]) > 0)
