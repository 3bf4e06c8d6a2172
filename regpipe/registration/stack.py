"""Resampling linearly aligned sessions into the `ImageStack` that all methods take."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product

import numpy as np

from regpipe.core.cache import MemoryCache
from regpipe.core.grid import RAS_AFFINE, Grid
from regpipe.core.intensity import compute_foreground_mask, compute_z_scores
from regpipe.core.resampling import resample_volume
from regpipe.core.threads import parallel_map
from regpipe.core.volume import Volume, find_bounding_box
from regpipe.data.alignment import LinearAlignment
from regpipe.data.contrasts import CONTRASTS
from regpipe.data.session import Session
from regpipe.data.stack import MARGIN_MM, ContrastImages, ImageStack
from regpipe.errors import InputError

_COARSE_SPACING_MM = 1.75


@dataclass(frozen=True)
class SharedWork:
    """What the groups of one interval share. Their sessions must have distinct labels, and keep their affines."""

    grid: Grid
    cache: MemoryCache


def compute_stack_grid(brain_masks: Sequence[Volume], alignment: LinearAlignment) -> Grid:
    """An isotropic grid around the aligned brains: 1 mm, or 2 mm if all scans are coarse."""
    pairs = list(zip(brain_masks, alignment.affines, strict=True))
    spacing = 1 if min(mask.grid.spacing.min() for mask in brain_masks) < _COARSE_SPACING_MM else 2
    full_grid = alignment.grid.reorient(RAS_AFFINE).with_spacing(spacing)
    corners = [mask.grid.transform(np.linalg.inv(affine)).get_corners() for mask, affine in pairs]
    coarse_grid = full_grid.with_spacing(2 * spacing).enclose_points(np.hstack(corners))
    brain_union = np.any([resample_volume(mask, coarse_grid, affine).data for mask, affine in pairs], axis=0)
    return full_grid.enclose_points(coarse_grid.crop(find_bounding_box(brain_union)).get_corners(), MARGIN_MM)


def build_image_stack(
    sessions: Sequence[Session],
    alignment: LinearAlignment,
    contrasts: Sequence[str] = (),
    required: Sequence[str] = (),
    shared: SharedWork | None = None,
) -> ImageStack:
    """Resample the sessions onto the grid of `shared`, or else onto their own `compute_stack_grid`.

    `contrasts` are those that the solver compares, by default the primary one; one that fewer than two sessions have
    is omitted. `required` are a network's inputs.

    Raises:
        InputError: If `contrasts` do not connect all sessions, or if a session lacks a required contrast.
    """
    grid = shared.grid if shared else compute_stack_grid([s.normalized.brain_mask for s in sessions], alignment)
    cache = shared.cache if shared else None

    def memoize[Value](index: int, name: str, resample: Callable[[Session, np.ndarray, Grid], Value]) -> Value:
        compute = partial(resample, sessions[index], alignment.affines[index], grid)
        return cache.get_value((sessions[index].label, grid, name), compute) if cache else compute()

    shape = (len(sessions), *grid.shape)
    arrays = np.empty(shape, np.float32), np.empty(shape, bool), np.empty(shape, bool)
    has_bright_csf = all(session.primary_contrast == "t2" for session in sessions)
    stack = ImageStack(grid, *arrays, has_bright_csf=has_bright_csf, cache=cache)

    def fill_row(index: int) -> None:
        for array, values in zip(arrays, memoize(index, "primary", _resample_primary), strict=True):
            array[index] = values

    def resample_contrast(name: str) -> ContrastImages:
        images = parallel_map(
            lambda index: memoize(index, name, partial(_resample_secondary, name, stack, index)), indices
        )
        return {index: image for index, image in enumerate(images) if image is not None}

    parallel_map(fill_row, indices := range(len(sessions)))
    primary = sessions[0].primary_column
    names = [name for name in CONTRASTS if name != primary and name in (*contrasts, *required)]
    resampled = {name: resample_contrast(name) for name in names}
    for name, (index, session) in product(required, enumerate(sessions)):
        if name != primary and index not in resampled[name]:
            raise InputError(f"{session.name}: has no {name} image that covers the brain, which the network requires")
    secondary = {name: images for name, images in resampled.items() if len(images) > 1}
    compares_primary = primary in contrasts or not contrasts
    if not compares_primary and (disconnected := _find_disconnected_scans(secondary, len(sessions))):
        raise InputError(
            f"{sessions[disconnected[0]].name} cannot be compared with the other scans in {', '.join(contrasts)}: "
            f"add {primary}"
        )
    unmasked = tuple(index for index, session in enumerate(sessions) if session.tumor_mask is None)
    return replace(stack, unmasked_indices=unmasked, secondary_images=secondary, compares_primary=compares_primary)


def align_by_headers(alignment: LinearAlignment) -> LinearAlignment:
    """Keep the scans' relative positions from their headers, by giving all of them the first scan's affine."""
    return replace(alignment, affines=alignment.affines[:1] * len(alignment.affines))


def _resample_primary(session: Session, affine: np.ndarray, grid: Grid) -> tuple[np.ndarray, ...]:
    """The skull-stripped image, the brain mask and the tumor mask."""
    scan = session.normalized
    image, brain, tumor = (
        resample_volume(v, grid, affine).data for v in (scan.image, scan.brain_mask, scan.tumor_mask)
    )
    return np.multiply(image, brain, out=image), brain, tumor


def _resample_secondary(
    name: str, stack: ImageStack, index: int, session: Session, affine: np.ndarray, grid: Grid
) -> np.ndarray | None:
    """None if `session`, which has `index` in `stack`, has no image that covers any of its normal tissue."""
    if not (image := session.secondary_images.get(name)):
        return None
    # Exclude voxels interpolated with padding: a slab's dark rim would be an edge that moves with the slab.
    foreground = image.with_data(compute_foreground_mask(image).data.astype(np.float32))
    is_valid = resample_volume(foreground, grid, affine).data > 0.99
    normal = is_valid & stack.brain_masks[index] & ~stack.tumor_masks[index]
    if not normal.any():
        return None
    return np.where(is_valid, compute_z_scores(resample_volume(image, grid, affine).data, normal), np.nan)


def _find_disconnected_scans(contrasts: dict[str, ContrastImages], scan_count: int) -> list[int]:
    """The indices of the scans that no chain of shared contrasts connects to those with the first contrast."""
    connected = set(next(iter(contrasts.values()), ()))
    for _ in contrasts:
        connected = connected.union(*(contrast for contrast in contrasts.values() if connected & contrast.keys()))
    return sorted(set(range(scan_count)) - connected)
