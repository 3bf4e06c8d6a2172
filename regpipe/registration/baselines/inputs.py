"""Converting an image stack to the intensities, masks and spacing that the external tools expect."""

from dataclasses import dataclass

import numpy as np

from regpipe.core.filters import smooth_volume, upsample_volume
from regpipe.core.grid import Grid
from regpipe.core.intensity import subtract_black_level
from regpipe.core.kernels.backend import get_numpy_backend
from regpipe.core.volume import Volume
from regpipe.data.stack import ImageStack
from regpipe.registration.similarity.features import compute_normal_tissue_mask

_BIAS_SIGMA_MM = 12


@dataclass(frozen=True, eq=False)
class MaskedImage:
    """`image` is 0 in the background and positive in tissue. `mask` marks normal-appearing tissue."""

    image: np.ndarray
    mask: np.ndarray


def average_images(inputs: list[MaskedImage]) -> MaskedImage:
    """The mean of the images, and the intersection of the masks."""
    images, masks = [masked.image for masked in inputs], [masked.mask for masked in inputs]
    return MaskedImage(np.mean(images, axis=0), np.all(masks, axis=0))


def prepare_images(stack: ImageStack, min_spacing_mm: float) -> tuple[list[MaskedImage], Grid]:
    """The images with the solver's masks, and their isotropic grid of at least `min_spacing_mm`."""
    is_downsampled = min_spacing_mm > 1.01 * stack.grid.spacing[0]
    grid = stack.grid.with_spacing(min_spacing_mm) if is_downsampled else stack.grid

    def downsample_array(volume: Volume) -> np.ndarray:
        return (smooth_volume(volume, min_spacing_mm / 2, grid) if is_downsampled else volume).data

    def prepare_image(z_scores: np.ndarray, brain_mask: np.ndarray, tumor_mask: np.ndarray) -> MaskedImage:
        # As z-scores, the background would equal the mean tissue intensity, and the brain would have a dark rim.
        image = subtract_black_level(Volume(z_scores, stack.grid), Volume(brain_mask, stack.grid))
        mask = compute_normal_tissue_mask(get_numpy_backend(), brain_mask, tumor_mask, stack.grid)
        return MaskedImage(downsample_array(image), downsample_array(Volume(mask, stack.grid)) > 0.5)

    return _match_bias_fields(list(map(prepare_image, stack.images, stack.brain_masks, stack.tumor_masks)), grid), grid


def _match_bias_fields(inputs: list[MaskedImage], grid: Grid) -> list[MaskedImage]:
    """Give each image the bias field of their mean, since a prepared series skips N4.

    A global metric, such as Elastix's, displaces tissue by millimeters to compensate for a few percent of bias.
    """
    mean, coarse_grid = average_images(inputs), grid.with_spacing(_BIAS_SIGMA_MM / 3)

    def compute_local_mean(image: np.ndarray) -> np.ndarray:
        """The offset makes the gain 1 far from normal tissue."""
        return smooth_volume(Volume(image * mean.mask, grid), _BIAS_SIGMA_MM, coarse_grid).data + 1e-3

    target = compute_local_mean(mean.image)
    gains = (upsample_volume(Volume(target / compute_local_mean(masked.image), coarse_grid), grid) for masked in inputs)
    return [MaskedImage(masked.image * gain.data, masked.mask) for masked, gain in zip(inputs, gains, strict=True)]
