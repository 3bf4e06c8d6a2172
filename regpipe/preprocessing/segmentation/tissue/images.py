"""The input image of a tissue classifier, and the numbering of its output classes."""

from collections.abc import Sequence

import numpy as np

from regpipe.core.filters import smooth_volume
from regpipe.core.intensity import subtract_black_level
from regpipe.core.resampling import resample_volume
from regpipe.core.volume import Volume, find_bounding_box
from regpipe.data.session import Session
from regpipe.errors import ImplausibleError
from regpipe.preprocessing.bias_correction.correction import correct_bias
from regpipe.preprocessing.segmentation.masks import restrict_to_foreground

_MIN_SPACING_MM = 1
_CLIP_PERCENTILES = (0.5, 99.5)  # vessels and hot voxels would otherwise form the brightest class


def build_classifier_input(session: Session) -> Volume:
    """The bias-corrected T1, or else the primary image: above 0 in normal-appearing tissue, and 0 elsewhere.

    A T2 is inverted, so that its classes are ordered as in a T1.
    """
    normal_mask = session.normalized.brain_mask.with_data(session.normalized.normal_mask)
    t1 = session.secondary_images.get("t1")
    image = t1 or session.corrected_image or session.image
    if t1:
        normal_mask = restrict_to_foreground(normal_mask, session, "t1")
    mask = resample_volume(normal_mask, image.grid)
    box = find_bounding_box(mask.data, margin=2)
    image, mask = image.crop(box), mask.crop(box)
    grid = image.grid.with_spacing(np.maximum(image.grid.spacing, _MIN_SPACING_MM))
    if not grid.matches(image.grid):
        image = smooth_volume(image, 0.4 * _MIN_SPACING_MM * (image.grid.spacing < _MIN_SPACING_MM - 1e-3), grid)
        mask = resample_volume(normal_mask, grid)
    if t1 or not session.corrected_image:
        image = correct_bias(image, mask)
    values = subtract_black_level(image, mask).data
    low, high = np.percentile(values[mask.data], _CLIP_PERCENTILES).tolist()
    if low == high:
        raise ImplausibleError(f"{session.name}: the brain has a constant intensity")
    if not t1 and session.primary_contrast == "t2":
        values, high = high - values, high - low
    return image.with_data((values / high).clip(1e-3, 1) * np.float32(1000) * mask.data)


def relabel_by_intensity(classes: Volume, image: Volume, labels: Sequence[int], name: str) -> Volume:
    """Assign `labels` to the non-zero `classes`, in ascending order of their mean intensity."""
    mask = image.data > 0
    class_masks = [mask & (classes.data == value) for value in np.setdiff1d(classes.data[mask], 0)]
    if len(class_masks) != len(labels):
        raise ImplausibleError(f"{name}: tissue segmentation found {len(class_masks)} of {len(labels)} classes")
    class_masks.sort(key=lambda class_mask: image.data[class_mask].mean())
    return classes.with_data(np.select(class_masks, labels).astype(np.int32))
