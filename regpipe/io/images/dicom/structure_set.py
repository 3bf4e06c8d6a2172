"""Rasterizing the contours of an RT structure set. Each contour stands for a slab as thick as its plane's spacing."""

from collections.abc import Sequence

import numpy as np
from pydicom import Dataset

from regpipe.core.affine import apply_affine, build_affine
from regpipe.core.grid import Grid
from regpipe.core.resampling import resample_volume
from regpipe.core.volume import Volume
from regpipe.errors import InputError
from regpipe.io.images.dicom.planes import SAME_PLANE_MM, group_offsets, insert_empty_planes, stack_planes
from regpipe.io.images.header import check_shape
from regpipe.io.images.itk import RAS_TO_LPS
from regpipe.io.images.structures import Structures

_CLOSED_TYPES = ("CLOSED_PLANAR", "CLOSEDPLANAR_XOR")
_PIXEL_MM = 0.5  # for contours that are oblique to the scan
_DEFAULT_SPACING_MM = 1.0


def read_structure_set(header: Dataset, scan_grid: Grid | None) -> Structures:
    """Contours that lie parallel to the slices of `scan_grid` are rasterized on its pixels."""
    contours = {int(item.ReferencedROINumber): item.get("ContourSequence") or () for item in header.ROIContourSequence}
    closed = {
        number: [c for c in items if c.ContourGeometricType in _CLOSED_TYPES] for number, items in contours.items()
    }
    names = {int(region.ROINumber): str(region.get("ROIName") or "") for region in header.StructureSetROISequence}
    # Points and lines, such as an isocenter, enclose no volume.
    names = {number: name for number, name in names.items() if closed.get(number) or not contours.get(number)}
    if not names:
        raise InputError("is an RT structure set without closed contours")

    def read_fractions(numbers: list[int]) -> tuple[np.ndarray, Grid]:
        return _rasterize_regions([_read_polygons(closed.get(number, ())) for number in numbers], scan_grid)

    return Structures(names, read_fractions, are_compartments=False)


def rasterize_polygons(polygons: Sequence[np.ndarray], shape: tuple[int, int]) -> np.ndarray:
    """The pixel centers that an odd number of (2, n) polygons of (column, row) enclose: inner contours are holes."""
    crossings = np.zeros((shape[0], shape[1] + 1), int)
    rows = np.arange(shape[0])[:, None]
    for x, y in polygons:
        next_x, next_y = np.roll(x, -1), np.roll(y, -1)
        row, edge = np.nonzero((y <= rows) != (next_y <= rows))
        columns = x[edge] + (row - y[edge]) * (next_x - x)[edge] / (next_y - y)[edge]
        np.add.at(crossings, (row, np.ceil(columns).astype(int)), 1)
    return crossings.cumsum(axis=1)[:, :-1] % 2 == 1


def _read_polygons(contours: Sequence[Dataset]) -> list[np.ndarray]:
    """(3, n) RAS points of each contour. A duplicate is dropped, since it would cancel the original."""
    values = dict.fromkeys(tuple(map(float, contour.ContourData)) for contour in contours)
    return [(np.reshape(points, (-1, 3)) * RAS_TO_LPS).T for points in values if len(points) >= 9]


def _rasterize_regions(regions: list[list[np.ndarray]], scan_grid: Grid | None) -> tuple[np.ndarray, Grid]:
    """Each region has its own planes, so several are resampled to the finest grid that encloses them all."""
    volumes = {
        index: Volume(*_rasterize_region(polygons, scan_grid)) for index, polygons in enumerate(regions) if polygons
    }
    if not volumes:
        return np.zeros((len(regions), 1, 1, 1), bool), Grid((1, 1, 1), np.eye(4))
    finest = min((volume.grid for volume in volumes.values()), key=lambda grid: round(grid.voxel_ml, 7))
    grid = finest.enclose_points(np.hstack([volume.grid.get_corners() for volume in volumes.values()]))
    check_shape((*grid.shape[:2], grid.shape[2] * len(regions)), is_mask=True)
    masks = np.zeros((len(regions), *grid.shape), bool)
    for index, volume in volumes.items():
        masks[index] = resample_volume(volume, grid).data
    return masks, grid


def _rasterize_region(polygons: list[np.ndarray], scan_grid: Grid | None) -> tuple[np.ndarray, Grid]:
    axes, default_spacing = _find_axes(polygons, scan_grid)
    # Rounding makes a contour through pixel centers include them on one side only, and so keeps its area.
    polygons = [apply_affine(np.linalg.inv(axes), polygon).round(2) for polygon in polygons]
    if max(np.ptp(polygon[2]) for polygon in polygons) > 4 * SAME_PLANE_MM:
        raise InputError("the contours of a structure do not lie in parallel planes")
    points = np.hstack(polygons)[:2]
    start = np.floor(points.min(axis=1)) - 1
    column_count, row_count = (np.ceil(points.max(axis=1)) + 2 - start).astype(int)
    stored_offsets, stored_indices = group_offsets(np.array([polygon[2].mean() for polygon in polygons]))
    offsets, indices = insert_empty_planes(stored_offsets, default_spacing, is_declared=False)
    check_shape((column_count, row_count, len(offsets)))
    planes = np.zeros((len(offsets), row_count, column_count), bool)
    for stored_index, index in enumerate(indices):
        coplanar = [polygons[i][:2] - start[:, None] for i in np.flatnonzero(stored_indices == stored_index)]
        planes[index] = rasterize_polygons(coplanar, (row_count, column_count))
    return stack_planes(planes, offsets, axes @ build_affine(shift=(*start, 0)))


def _find_axes(polygons: list[np.ndarray], scan_grid: Grid | None) -> tuple[np.ndarray, float]:
    """The `axes` of the contours' planes, and the slice spacing to assume if they do not determine it."""
    centered = np.hstack([polygon - polygon.mean(axis=1, keepdims=True) for polygon in polygons])
    normal = np.linalg.eigh(centered @ centered.T)[1][:, 0]
    axes, spacing = np.eye(4), _DEFAULT_SPACING_MM
    if scan_grid:
        directions = scan_grid.affine[:3, :3] / scan_grid.spacing
        spacing = scan_grid.spacing[abs(normal @ directions).argmax()]
        for first, second in ((2, 1), (2, 0), (1, 0)):
            scan_normal = np.cross(directions[:, first], directions[:, second])
            scan_normal /= np.linalg.norm(scan_normal)
            if abs(scan_normal @ centered).max() < SAME_PLANE_MM:
                axes[:3] = np.column_stack(
                    [*scan_grid.affine[:3, [first, second]].T, scan_normal, scan_grid.affine[:3, 3]]
                )
                return axes, spacing
    row_direction = np.cross(normal, np.eye(3)[abs(normal).argmin()])
    row_direction *= _PIXEL_MM / np.linalg.norm(row_direction)
    axes[:3, :3] = np.column_stack([row_direction, np.cross(normal, row_direction), normal])
    return axes, spacing
