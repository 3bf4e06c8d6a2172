"""Detecting non-corresponding tissue in scans without a tumor mask.

An unmasked lesion's edge is aligned like any other, so infiltration is measured as expansion. All lesion candidates
are therefore excluded from a coarse registration. A candidate whose edge still differs between the warped scans has
not moved with the surrounding tissue.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from regpipe.core.displacement import Deformation, DisplacementField
from regpipe.core.filters import smooth_volume, upsample_volume
from regpipe.core.grid import Grid
from regpipe.core.kernels.cpu.holes import fill_holes
from regpipe.core.resampling import resample_volume, warp_volume
from regpipe.core.threads import parallel_map
from regpipe.core.volume import Volume
from regpipe.data.stack import ImageStack
from regpipe.registration.noncorrespondence.candidates import MIN_STD, LesionCandidates, estimate_bias_field

_SPACING_MM = 2
_MAX_NORMAL_RANGE = 2.0  # in standard deviations of normal tissue, like _MIN_CHANGE
_MIN_CHANGE = 1.5
_MAX_NORMAL_FRACTION = 0.4  # below this fraction of a lesion's z-score, another scan counts as normal
_EROSION_SIGMA_MM = 1.5
_DILATION_SIGMA_MM, _DILATION_THRESHOLD = 7, 0.005  # dilates a shell of changed tissue by 10 to 15 mm


def mask_noncorrespondence(stack: ImageStack, register: Callable[[ImageStack], list[Deformation]]) -> ImageStack:
    """Use non-corresponding tissue as the tumor mask of each unmasked scan. `register` may be coarse."""
    grid, candidates = _detect_candidates(stack)
    scan_indices = range(len(candidates))
    excluded = np.stack([candidate.bright | candidate.dark for candidate in candidates])
    if not excluded[list(stack.unmasked_indices)].any():
        return stack
    for scan in set(scan_indices).difference(stack.unmasked_indices):
        excluded[scan] = resample_volume(Volume(stack.tumor_masks[scan], stack.grid), grid).data
    images = np.stack([candidate.image for candidate in candidates])
    brain_masks = np.stack([candidate.brain for candidate in candidates])
    deformations = register(_renormalize_images(ImageStack(grid, images, brain_masks, excluded), scan_indices))
    changed = _find_changed_regions(candidates, [deformation.forward for deformation in deformations], grid)

    def find_noncorrespondence(scan: int) -> Volume:
        bright, dark = (warp_volume(region, deformations[scan].inverse, grid).data for region in changed)
        return Volume(bright & candidates[scan].bright | dark & candidates[scan].dark, grid)

    return _set_tumor_masks(stack, find_noncorrespondence)


def mask_lesion_candidates(stack: ImageStack) -> ImageStack:
    """Use all lesion candidates, changed or not, as the tumor mask of each unmasked scan."""
    grid, candidates = _detect_candidates(stack)
    return _set_tumor_masks(stack, lambda scan: Volume(candidates[scan].bright | candidates[scan].dark, grid))


def _detect_candidates(stack: ImageStack) -> tuple[Grid, list[LesionCandidates]]:
    grid, images = stack.grid.with_spacing(_SPACING_MM), (Volume(image, stack.grid) for image in stack.images)
    pairs = zip(images, stack.brain_masks, strict=True)
    return grid, parallel_map(lambda pair: LesionCandidates.from_image(*pair, grid), pairs)


def _set_tumor_masks(stack: ImageStack, find_mask: Callable[[int], Volume]) -> ImageStack:
    tumor_masks = stack.tumor_masks.copy()

    def set_mask(scan: int) -> None:
        tumor_masks[scan] = (upsample_volume(find_mask(scan), stack.grid).data > 0.5) & stack.brain_masks[scan]

    parallel_map(set_mask, stack.unmasked_indices)
    return _renormalize_images(replace(stack, tumor_masks=tumor_masks), stack.unmasked_indices)


def _renormalize_images(stack: ImageStack, scan_indices: Sequence[int]) -> ImageStack:
    """Recompute the z-scores of the scans at `scan_indices` without their tumors."""
    images = stack.images.copy()

    def renormalize(scan: int) -> None:
        image, brain = images[scan], stack.brain_masks[scan]
        if len(normal := image[brain & ~stack.tumor_masks[scan]]):
            image -= normal.mean()
            image *= brain / max(normal.std(), np.float32(MIN_STD))

    parallel_map(renormalize, scan_indices)
    return replace(stack, images=images)


def _find_changed_regions(
    candidates: Sequence[LesionCandidates], fields: Sequence[DisplacementField], grid: Grid
) -> list[Volume]:
    """Two dilated masks in the mean space: tissue that is normal in one scan and bright, or dark, in another."""

    def warp_candidates(scan: int) -> list[np.ndarray]:
        candidate = candidates[scan]
        arrays = (candidate.image, candidate.z_scores, candidate.brain, candidate.bright, candidate.dark)
        return [warp_volume(Volume(array, grid), fields[scan], grid).data for array in arrays]

    warped = parallel_map(warp_candidates, range(len(fields)))
    images, z_scores, brain_masks, bright, dark = map(np.stack, zip(*warped, strict=True))
    bright, dark = bright.max(axis=0), dark.max(axis=0)
    residuals = _compute_residuals(images, brain_masks, ~bright & ~dark, grid)
    z_scores = _compute_masked_mean(z_scores, brain_masks) + residuals
    z_scores[~brain_masks] = np.nan
    high, low = np.fmax.reduce(z_scores), np.fmin.reduce(z_scores)

    regions = []
    for mask, lesion_z, other_z in ((bright, high, low), (dark, -low, -high)):
        changed = mask & (other_z < _MAX_NORMAL_FRACTION * lesion_z) & (lesion_z - other_z > _MIN_CHANGE)
        eroded = smooth_volume(Volume(changed, grid), _EROSION_SIGMA_MM).data > 0.5
        dilated = smooth_volume(Volume(eroded, grid), _DILATION_SIGMA_MM).data > _DILATION_THRESHOLD
        regions.append(Volume(fill_holes(dilated), grid))
    return regions


def _compute_residuals(images: np.ndarray, brain_masks: np.ndarray, normal: np.ndarray, grid: Grid) -> np.ndarray:
    """Warped images minus their mean, with the bias field of that difference removed.

    The bias is estimated in `normal`, then wherever the scans agree: a lobe that is bright in all of them is no lesion.
    """
    residuals = (images - _compute_masked_mean(images, brain_masks)) * brain_masks
    for _ in range(3):
        for residual, brain in zip(residuals, brain_masks, strict=True):
            residual -= estimate_bias_field(Volume(residual, grid), normal & brain) * brain
        normal = np.ptp(residuals, axis=0) < _MAX_NORMAL_RANGE
    return residuals


def _compute_masked_mean(images: np.ndarray, brain_masks: np.ndarray) -> np.ndarray:
    return (images * brain_masks).sum(axis=0) / brain_masks.sum(axis=0, dtype=np.float32).clip(1)
