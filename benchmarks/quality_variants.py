"""The edits that `quality.py` applies to a valid pair of sessions: input errors, and unusual but valid input."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import ArrayLike
from quality_series import VOLUME_FIELDS, add_noise, map_volumes

from regpipe.core.affine import apply_affine, build_affine, build_anchored_affine, build_rotation
from regpipe.core.filters import smooth_volume
from regpipe.core.resampling import resample_volume
from regpipe.core.volume import Volume
from regpipe.data.session import Session

type Variant = Callable[[Session, Session], Sequence[Session] | None]
"""Takes the first and the last session. Returns None if it does not apply to them."""

IMAGES = VOLUME_FIELDS[:2]
_MIN_TUMOR_ML = 5
_MIN_VOLUME_RATIO = 1.5


def find_array_axis(session: Session, ras_axis: int) -> int:
    return int(abs(session.image.grid.affine[ras_axis, :3] / session.image.grid.spacing).argmax())


def transform_header(session: Session, matrix: np.ndarray) -> Session:
    session = map_volumes(session, lambda volume: Volume(volume.data, volume.grid.transform(matrix)))
    template_affine = None if session.template_affine is None else matrix @ session.template_affine
    return replace(session, template_affine=template_affine)


def scale_header(session: Session, ras_factors: Sequence[float]) -> Session:
    factors, grid = np.ones(3), session.image.grid
    factors[[find_array_axis(session, axis) for axis in range(3)]] = ras_factors
    return transform_header(session, grid.affine @ build_affine(factors) @ grid.inverse)


def rotate_header(session: Session) -> Session:
    return transform_header(session, build_anchored_affine(build_rotation(np.array([0.2, 0, 0.35])), *np.zeros((2, 3))))


def flip_voxels(session: Session, ras_axis: int, names: Sequence[str] = VOLUME_FIELDS) -> Session:
    axis = find_array_axis(session, ras_axis)
    return map_volumes(session, lambda volume: volume.with_data(np.flip(volume.data, axis).copy()), names)


def thicken_slices(session: Session, ras_axis: int, thickness_mm: float) -> Session:
    grid = session.image.grid
    is_slice_axis = np.arange(3) == find_array_axis(session, ras_axis)
    thick_grid = grid.with_spacing(np.maximum(grid.spacing, thickness_mm * is_slice_axis))

    def average_slices(volume: Volume) -> Volume:
        averaged = smooth_volume(volume, 0.3 * thickness_mm * is_slice_axis, thick_grid)
        return averaged.with_data(averaged.data > 0.5) if volume.data.dtype == bool else averaged

    return map_volumes(session, average_slices)


def clear_region(session: Session, is_cleared: np.ndarray, names: Sequence[str] = VOLUME_FIELDS) -> Session:
    return map_volumes(session, lambda volume: volume.with_data(volume.data * ~is_cleared), names)


def get_offsets_from_vertex(session: Session) -> np.ndarray:
    brain = session.masks["brain"]
    points = apply_affine(brain.grid.affine, 2 * np.array(np.nonzero(brain.data[::2, ::2, ::2])))
    return brain.grid.get_points(np.float32) - points[:, points[2].argmax(), None, None, None].astype(np.float32)


def truncate_tumor(session: Session, normal: Sequence[float]) -> Session:
    """Clear the side of a plane through the tumor's centroid that has less brain."""
    center = session.masks["tumor"].centroid
    outward = np.array(normal) * np.sign(normal @ (center - session.masks["brain"].centroid))
    return clear_region(session, np.tensordot(outward, session.image.grid.get_points(np.float32), 1) > outward @ center)


def offset_mask(session: Session, kind: str, threshold: float) -> Session:
    """A `threshold` of 0.23 dilates by about 1.5 mm, and 0.77 erodes."""
    return map_volumes(session, lambda mask: mask.with_data(smooth_volume(mask, 2).data > threshold), [f"{kind}_mask"])


def take_tumor_mask(session: Session, source: Session, shift_mm: ArrayLike = (0, 0, 0)) -> Session:
    mask = resample_volume(source.masks["tumor"], session.image.grid, build_affine(1, shift_mm))
    return replace(session, tumor_mask=mask)


def quantize_image(session: Session) -> Session:
    data = session.image.data
    return replace(session, image=session.image.with_data(np.rint(255.0 * data / data.max()).astype(np.float32)))


def edit_last(edit: Callable[..., Session], *arguments: object) -> Variant:
    return lambda first, last: (first, edit(last, *arguments))


def edit_rescan(edit: Callable[..., Session], *arguments: object) -> Variant:
    return lambda first, _: (first, edit(add_noise(first), *arguments))


def require_tumor(variant: Variant, min_volume_ratio: float = 1) -> Variant:
    def apply_variant(first: Session, last: Session) -> Sequence[Session] | None:
        smaller, larger = sorted(s.tumor_mask.nonzero_ml if s.tumor_mask else 0 for s in (first, last))
        is_applicable = smaller > _MIN_TUMOR_ML and larger >= min_volume_ratio * smaller
        return variant(first, last) if is_applicable else None

    return apply_variant


require_growth = partial(require_tumor, min_volume_ratio=_MIN_VOLUME_RATIO)

VALID_VARIANTS: dict[str, Variant] = {
    "head rotated by 23 degrees": edit_last(rotate_header),
    "5 mm slices": edit_last(thicken_slices, 2, 5),
    "brain mask dilated": edit_last(offset_mask, "brain", 0.23),
    "brain mask eroded": edit_last(offset_mask, "brain", 0.77),
    "tumor mask dilated": require_tumor(edit_last(offset_mask, "tumor", 0.23)),
    "tumor mask eroded": require_tumor(edit_last(offset_mask, "tumor", 0.77)),
    "rescan": edit_rescan(lambda session: session),
}

INVALID_VARIANTS: dict[str, Variant] = {
    **{f"mirrored: voxels along {'xyz'[axis]}": edit_last(flip_voxels, axis) for axis in range(3)},
    "mirrored: header, and rotated": edit_last(lambda session: rotate_header(scale_header(session, (-1, 1, 1)))),
    "voxel size: +2%": edit_last(scale_header, [1.02] * 3),
    "voxel size: -2%": edit_last(scale_header, [0.98] * 3),
    "voxel size: -6% in plane": edit_last(scale_header, [0.94, 0.94, 1]),
    "slice gap: -5%": edit_last(scale_header, [1, 1, 0.95]),
    "slice gap: +20%": edit_last(scale_header, [1, 1, 1.2]),
    "duplicate: 8 bits": lambda first, _: (first, quantize_image(first)),
    "duplicate: rotated": lambda first, _: (first, rotate_header(first)),
    "partial brain: top 25 mm": edit_last(lambda s: clear_region(s, get_offsets_from_vertex(s)[2] > -25)),
    "partial brain: blank image": edit_last(lambda s: clear_region(s, get_offsets_from_vertex(s)[2] < -100, IMAGES)),
    "partial brain: gap in the mask": edit_last(
        lambda s: clear_region(s, np.linalg.norm(get_offsets_from_vertex(s), axis=0) < 30, ["brain_mask"])
    ),
    "truncated tumor: axial": require_tumor(edit_last(truncate_tumor, np.array([0, 0, 1]))),
    "truncated tumor: oblique": require_tumor(edit_last(truncate_tumor, np.array([0.3, 0.9, 0.3]))),
    "misplaced mask: flipped": require_tumor(edit_last(flip_voxels, 0, ["tumor_mask"])),
    "misplaced mask: 10 mm": require_tumor(edit_last(lambda session: take_tumor_mask(session, session, (0, 0, 10)))),
    "misplaced mask: 25 mm": require_tumor(edit_last(lambda session: take_tumor_mask(session, session, (0, 25, 0)))),
    "mask of another session: swapped": require_growth(lambda a, b: (take_tumor_mask(a, b), take_tumor_mask(b, a))),
    "mask of another session: first twice": require_growth(lambda a, b: (a, take_tumor_mask(b, a))),
    "mask of another session: last twice": require_growth(lambda a, b: (take_tumor_mask(a, b), b)),
}
"""By the kind of error, a colon, and the variant."""
