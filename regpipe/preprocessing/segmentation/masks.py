"""A segmentation network's input channels, and the conversion of its labels to validated masks."""

from collections.abc import Sequence

import numpy as np
from scipy import ndimage

from regpipe.core.affine import build_affine
from regpipe.core.grid import RAS_AFFINE, Grid
from regpipe.core.intensity import compute_foreground_mask, subtract_black_level
from regpipe.core.kernels.cpu.holes import fill_holes
from regpipe.core.resampling import resample_volume
from regpipe.core.threads import limit_threads
from regpipe.core.volume import Volume
from regpipe.data.label_schemes import LabelScheme, build_label_scheme
from regpipe.data.session import Session
from regpipe.errors import ImplausibleError
from regpipe.preprocessing.brain_extraction.mask import MAX_BRAIN_ML, MIN_BRAIN_ML, extract_brain

_AXIS_SIGNS = {"LAS": (-1, 1, 1), "LPS": (-1, -1, 1)}
_MIN_COVERAGE = 0.5
_MIN_LARGEST_COMPONENT_FRACTION = 0.9
_MIN_FOREGROUND_FRACTION = 0.8
_MAX_TUMOR_FRACTION = 0.5
_FILLED_LABEL = 5  # no named scheme has it, so these labels cannot be mistaken for one


def reorient_grid(grid: Grid, orientation: str) -> Grid:
    """The same voxels, in the axis order of an "LAS" or "LPS" file."""
    return grid.reorient(build_affine(_AXIS_SIGNS[orientation]) @ RAS_AFFINE)


@limit_threads(None)  # for scipy's own BLAS
def get_or_extract_brain(session: Session) -> Volume:
    """An extracted mask is provisional: normalization makes a better one once the tumor is known."""
    return session.brain_mask or extract_brain(session.image, None, session.name)[0]


def build_channels(session: Session, contrasts: Sequence[str], grid: Grid, brain_mask: Volume | None) -> list[Volume]:
    """Resample `contrasts` to `grid`. They are exactly 0 outside any `brain_mask`, from which nnU-Net infers it."""
    channels = [resample_volume(session.images[contrast], grid) for contrast in contrasts]
    if not brain_mask:
        return channels
    brain_mask = resample_volume(brain_mask, grid)
    return [
        subtract_black_level(channel, restrict_to_foreground(brain_mask, session, contrast))
        for channel, contrast in zip(channels, contrasts, strict=True)
    ]


def restrict_to_foreground(brain_mask: Volume, session: Session, contrast: str) -> Volume:
    """Intersect `brain_mask` with the foreground of one contrast, which must cover `_MIN_COVERAGE` of it."""
    foreground = resample_volume(compute_foreground_mask(session.images[contrast]), brain_mask.grid)
    overlap = brain_mask.with_data(brain_mask.data & foreground.data)
    if overlap.nonzero_ml < _MIN_COVERAGE * brain_mask.nonzero_ml:
        coverage = overlap.nonzero_ml / brain_mask.nonzero_ml
        raise ImplausibleError(f"{session.name}: {contrast} covers only {coverage:.0%} of the brain")
    return overlap


def build_brain_mask(session: Session, labels: Volume, tool_name: str) -> Volume:
    """The brain mask on the grid of `session.image`, including any tumor mask."""

    def check_mask(is_plausible: bool, cause: str) -> None:
        if not is_plausible:
            raise ImplausibleError(f"{session.name}: {tool_name}'s brain mask {cause}; supply a brain mask")

    mask = resample_volume(labels.with_data(labels.data > 0), session.image.grid)
    check_mask(MIN_BRAIN_ML <= mask.nonzero_ml <= MAX_BRAIN_ML, f"has an implausible volume, {mask.nonzero_ml:,.4g} ml")
    sizes = np.bincount(ndimage.label(mask.data)[0][mask.data]).tolist()
    check_mask(max(sizes) >= _MIN_LARGEST_COMPONENT_FRACTION * sum(sizes), "has several large connected components")
    foreground_fraction = compute_foreground_mask(session.image).data[mask.data].mean()
    check_mask(foreground_fraction >= _MIN_FOREGROUND_FRACTION, "extends far outside the head")
    return mask.with_data(mask.data | lesion.data) if (lesion := session.lesion_mask) else mask


def build_tumor_mask(
    labels: Volume, brain_mask: Volume, non_tumor_labels: Sequence[int], name: str, tool_name: str
) -> Volume:
    """The tumor mask within `brain_mask`. Holes are filled, as models omit necrosis, except at `non_tumor_labels`."""
    values = resample_volume(labels, brain_mask.grid).data
    is_allowed = brain_mask.data & ~np.isin(values, non_tumor_labels)
    mask = brain_mask.with_data(fill_holes((values > 0) & is_allowed) & is_allowed)
    if (fraction := mask.nonzero_ml / brain_mask.nonzero_ml) > _MAX_TUMOR_FRACTION:
        raise ImplausibleError(
            f"{name}: {tool_name}'s tumor mask fills {fraction:.0%} of the brain; supply a tumor mask"
        )
    return mask


def add_compartments(session: Session, labels: Volume, scheme: LabelScheme) -> Session:
    """Divide the session's tumor mask by a network's `labels`. The holes that were filled have no particular kind."""
    assert session.tumor_mask
    mask, values = session.tumor_mask, resample_volume(labels, session.tumor_mask.grid).data
    values = np.where(values > 0, values, _FILLED_LABEL).astype(np.int16) * mask.data
    return session.with_tumor_labels(
        mask.with_data(values), build_label_scheme(scheme.compartments | {_FILLED_LABEL: "tumor"})
    )
