"""Whether a session's field of view contains its tumor.

The field of view may end inside the array, at any angle, if the scan was padded or resampled. Where it truncates the
brain, the brain ends in a plane at nearly its full cross section, whereas the brain's own surface tapers.
"""

from collections.abc import Iterator

import numpy as np

from regpipe.core.affine import apply_affine
from regpipe.core.volume import Volume, find_bounding_box
from regpipe.data.session import Session

_MAX_TRUNCATED_AREA_MM2 = 100
_MIN_SECTION_RATIO = 0.63  # the last cross section over a deeper one; a whole brain in thick slices reaches 0.59
_MAX_OUTER_RATIO = 0.1  # the cross section past the plane over the last one
_MIN_DEPTH_MM = 6
_SECTION_OFFSETS_MM = np.mgrid[-150:151:3, -150:151:3].reshape(2, -1)
_PLANE_COUNT = 100
_SAMPLE_COUNT = 1000


def check_tumor_coverage(session: Session) -> Session:
    """Add a warning if the field of view ends in a substantial cross section of the tumor."""
    if not session.tumor_mask:
        return session
    area = max((area for area, ratio in _measure_tumor_faces(session) if ratio > _MIN_SECTION_RATIO), default=0.0)
    session = session.add_measurements(tumor_truncated_mm2=area)
    if area <= _MAX_TRUNCATED_AREA_MM2:
        return session
    return session.add_issue("coverage", "the tumor extends past the field of view, so its growth is not measured")


def _measure_tumor_faces(session: Session) -> Iterator[tuple[float, float]]:
    """For each plane that bounds the brain in the tumor: the tumor's area in mm², and the ratio of cross sections."""
    image, brain, tumor = session.image, session.masks["brain"].data, session.masks["tumor"].data
    if not tumor.any():
        return

    def is_acquired(indices: tuple[slice | np.ndarray, ...]) -> np.ndarray:
        return brain[indices] & (image.data[indices] != 0)

    box = find_bounding_box(tumor, margin=1)
    acquired, grid = is_acquired(box), image.grid
    points = apply_affine(grid.crop(box).affine, np.nonzero(tumor[box] & _find_surface(acquired)))
    if points.shape[1] < 3:
        return

    def count_section(normal: np.ndarray, offset: float) -> int:
        center = points.mean(axis=1)
        center += (offset - normal @ center) * normal
        positions = center[:, None] + np.linalg.svd(normal[None])[2][1:].T @ _SECTION_OFFSETS_MM
        indices = np.rint(apply_affine(grid.inverse, positions)).astype(int)
        return int(is_acquired(tuple(indices[:, ((indices.T >= 0) & (grid.shape > indices.T)).all(axis=1)])).sum())

    for normal, offset in _propose_planes(points, image):
        step_mm = abs(normal @ grid.affine[:3, :3]).max()
        area = float(np.sum(abs(normal @ points - offset) < step_mm / 2) * 1000 * grid.voxel_ml / step_mm)
        if area > _MAX_TRUNCATED_AREA_MM2:
            depths = (-1.4 * step_mm, 0.4 * step_mm, 0.4 * step_mm + max(_MIN_DEPTH_MM, 2 * step_mm))
            outer, last, deeper = (count_section(normal, offset - depth) for depth in depths)
            if outer < _MAX_OUTER_RATIO * last:
                yield area, last / max(deeper, last)


def _find_surface(mask: np.ndarray) -> np.ndarray:
    """The voxels of `mask` that share a face with its background, or with the outside of the array."""
    padded, is_interior = np.pad(mask, 1), mask.copy()
    for axis in range(3):
        for side in (slice(None, -2), slice(2, None)):
            is_interior &= padded[tuple(side if other == axis else slice(1, -1) for other in range(3))]
    return mask & ~is_interior


def _propose_planes(points: np.ndarray, image: Volume) -> Iterator[tuple[np.ndarray, float]]:
    """Unit normals and offsets: the outermost slices through (3, n) `points`, and their dominant plane by RANSAC."""
    for row in image.grid.inverse[:3, :3]:
        for normal in np.outer((1, -1), row / np.linalg.norm(row)):
            yield normal, (normal @ points).max()

    rng, tolerance_mm = np.random.default_rng(0), image.grid.spacing.mean() / 2
    samples = rng.choice(points.T, _SAMPLE_COUNT)
    a, b, c = rng.choice(samples, (3, _PLANE_COUNT))
    normals = np.cross(b - a, c - a)
    lengths = np.linalg.norm(normals, axis=1)
    is_inlier = abs(samples @ normals.T - (a * normals).sum(axis=1)) < tolerance_mm * lengths
    inliers = samples[is_inlier[:, is_inlier.sum(axis=0).argmax()]]
    if len(inliers) >= 3:
        center = inliers.mean(axis=0)
        for normal in np.outer((1, -1), np.linalg.svd(inliers - center, full_matrices=False)[2][2]):
            yield normal, normal @ center
