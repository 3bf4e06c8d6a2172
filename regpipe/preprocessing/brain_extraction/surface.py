"""A deformable surface that moves from the template's brain boundary to the brain's edge in a head image.

Each vertex searches along its normal for the step from tissue to dark CSF or bone. Edge scores are smoothed over the
surface, coarse to fine, so that no vertex follows a sulcus, a vein or a bridge to the scalp. Where there is no
edge, as at a craniotomy or an open cavity, the surface is interpolated from its surroundings.
"""

from functools import cache

import numpy as np
from scipy import ndimage, sparse
from scipy.spatial import KDTree

from regpipe.core.affine import apply_affine
from regpipe.core.displacement import DisplacementField
from regpipe.core.filters import smooth_volume
from regpipe.core.grid import Grid
from regpipe.core.intensity import divide_by_local_mean
from regpipe.core.resampling import warp_volume
from regpipe.core.sampling import is_in_field_of_view, sample_volume
from regpipe.core.volume import Volume
from regpipe.io import icbm
from regpipe.preprocessing.template_registration.search import resample_template_brain

_VERTEX_SPACING_MM = 3
_NEIGHBOR_COUNT = 9
_LEVELS = ((6, 30), (5, 6), (3, 1))  # the search radius in mm, and the number of smoothing passes
_INSIDE_MM, _OUTSIDE_MM = 5, 2  # the lengths of an edge profile's bright and dark parts
_DARK_INTENSITY, _TISSUE_INTENSITY = 0.35, 0.8  # relative to the brain's local mean
_DISPLACEMENT_PENALTY = 0.1  # at the search radius; a perfect edge scores 1
_SOFTMAX_TEMPERATURE = 0.03  # a soft argmax resolves offsets under 1 mm
_MARGIN_MM = 0.5
_CONFIDENCE_RANGE = (0.5, 0.8)  # the edge scores, relative to their mean, at which confidence is 0 and 1
_INTERPOLATION_PASSES = 200


def fit_brain_surface(head: Volume, template_affine: np.ndarray, tumor_mask: Volume | None) -> tuple[Volume, float]:
    """Return the mask that the surface encloses, and its mean edge contrast: 1 for a perfect edge, 0 for none.

    Args:
        head: Intensities with 0 for no signal.
        template_affine: The 4x4 map from ICBM RAS points to those of `head`.
        tumor_mask: On the same grid. It counts as brain at any intensity.
    """
    template_vertices, template_normals, averaging_matrix = _build_template_surface()

    def smooth_values(values: np.ndarray, pass_count: int) -> np.ndarray:
        for _ in range(pass_count):
            values = averaging_matrix @ values
        return values

    to_template = np.linalg.inv(template_affine)
    initial_vertices = apply_affine(template_affine, template_vertices)
    normals = _normalize_vectors(to_template[:3, :3].T @ template_normals)
    tissue = _compute_tissue_membership(head, template_affine, tumor_mask)
    offsets = np.zeros(initial_vertices.shape[1])
    for radius, pass_count in _LEVELS:
        scores = _compute_edge_scores(tissue, initial_vertices + offsets * normals, normals, radius)
        scores = smooth_values(scores, pass_count) - _DISPLACEMENT_PENALTY * np.linspace(-1, 1, 2 * radius + 1) ** 2
        weights = np.exp((scores - scores.max(axis=1, keepdims=True)) / _SOFTMAX_TEMPERATURE)
        offsets += smooth_values(weights @ np.arange(-radius, radius + 1) / weights.sum(axis=1), pass_count)
    vertices = initial_vertices + offsets * normals
    is_visible = is_in_field_of_view(head.grid, vertices)
    edge_scores = _compute_edge_scores(tissue, vertices, normals, 0)[:, 0]
    edge_contrast = edge_scores[is_visible].sum() / max(is_visible.sum(), 1)
    relative_scores = smooth_values(edge_scores, _LEVELS[1][1]) / max(edge_contrast, 1e-6)
    offsets = _interpolate_offsets(offsets, np.interp(relative_scores, _CONFIDENCE_RANGE, (0, 1)), averaging_matrix)
    field = _interpolate_displacements(initial_vertices + (offsets + _MARGIN_MM) * normals, initial_vertices, head.grid)
    vectors = apply_affine(to_template, field.compute_positions()) - field.grid.get_points()
    return warp_volume(icbm.load_brain_mask(), DisplacementField(vectors, field.grid), head.grid), float(edge_contrast)


@cache
def _build_template_surface() -> tuple[np.ndarray, np.ndarray, sparse.csr_array]:
    """(3, n) vertices in ICBM RAS mm, their outward normals, and the (n, n) matrix that averages neighbors."""
    grid = icbm.load_brain_mask().grid.with_spacing(_VERTEX_SPACING_MM)
    smoothed = smooth_volume(icbm.load_brain_mask(), 2.5, grid).data
    mask = smoothed > 0.5
    boundary = mask & ~ndimage.binary_erosion(mask, border_value=1)
    gradients = grid.inverse[:3, :3].T @ np.array(np.gradient(smoothed))[:, boundary]
    magnitudes, normals = np.linalg.norm(gradients, axis=0), -_normalize_vectors(gradients)
    isosurface_distances = np.minimum((smoothed[boundary] - 0.5) / np.maximum(magnitudes, 1e-6), _VERTEX_SPACING_MM)
    vertices = apply_affine(grid.affine, np.nonzero(boundary)) + isosurface_distances * normals
    features = np.vstack([vertices, 5 * normals]).T  # the two walls of a fissure are close, but not neighbors
    neighbors = KDTree(features).query(features, _NEIGHBOR_COUNT)[1].ravel()
    weights, row_starts = (
        np.full(neighbors.size, 1 / _NEIGHBOR_COUNT),
        np.arange(0, neighbors.size + 1, _NEIGHBOR_COUNT),
    )
    return vertices, normals, sparse.csr_array((weights, neighbors, row_starts))


def _compute_tissue_membership(head: Volume, template_affine: np.ndarray, tumor_mask: Volume | None) -> Volume:
    """1 where a voxel is about as bright as the brain's local mean, or brighter, and 0 where it is dark."""
    grid = head.grid.with_spacing(4)
    coarse = smooth_volume(head, 1.5, grid)
    mask = resample_template_brain(grid, template_affine).data
    median = np.median(coarse.data[mask])
    mask &= (coarse.data > 0.4 * median) & (coarse.data < 1.5 * median)
    relative = divide_by_local_mean(head, coarse, mask, 15).data
    membership = np.clip((relative - _DARK_INTENSITY) / (_TISSUE_INTENSITY - _DARK_INTENSITY), 0, 1)
    return head.with_data(np.maximum(membership, tumor_mask.data) if tumor_mask else membership)


def _compute_edge_scores(tissue: Volume, vertices: np.ndarray, normals: np.ndarray, radius: int) -> np.ndarray:
    """(n, 2 * radius + 1) scores at steps of 1 mm along each normal; 0 outside the field of view."""
    offsets = np.arange(-radius - _INSIDE_MM, radius + _OUTSIDE_MM) + 0.5
    profiles = sample_volume(tissue, vertices[..., None] + normals[..., None] * offsets)
    windows = np.lib.stride_tricks.sliding_window_view(profiles, _INSIDE_MM + _OUTSIDE_MM, axis=1)
    inside, outside = windows[..., :_INSIDE_MM], windows[..., _INSIDE_MM:]
    # Without the minimum, the marrow beyond a thin dark gap would score as brain.
    scores = (inside.mean(axis=2) + inside.min(axis=2)) / 2 - outside.mean(axis=2)
    return scores * is_in_field_of_view(tissue.grid, vertices)[:, None]


def _interpolate_offsets(offsets: np.ndarray, confidence: np.ndarray, averaging_matrix: sparse.csr_array) -> np.ndarray:
    """Replace each offset with its neighbors' mean as far as its `confidence`, from 0 to 1, is lacking."""
    interpolated = offsets
    for _ in range(_INTERPOLATION_PASSES):
        interpolated = confidence * offsets + (1 - confidence) * (averaging_matrix @ interpolated)
    return interpolated


def _interpolate_displacements(sources: np.ndarray, targets: np.ndarray, reference_grid: Grid) -> DisplacementField:
    """A smooth field that maps (3, n) RAS `sources` approximately to `targets`, by normalized convolution."""
    grid = reference_grid.with_spacing(_VERTEX_SPACING_MM)
    indices = np.ravel_multi_index(np.rint(apply_affine(grid.inverse, sources)).astype(int), grid.shape, mode="clip")
    smoothed = []
    for values in (*(targets - sources), np.ones(len(indices))):
        sums = Volume(np.bincount(indices, values, np.prod(grid.shape)).reshape(grid.shape), grid)
        # The wide kernel extends the field to the interior.
        smoothed.append(smooth_volume(sums, 2).data + 0.01 * smooth_volume(sums, 8).data)
    return DisplacementField(np.array(smoothed[:3]) / (smoothed[3] + 1e-6), grid)


def _normalize_vectors(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=0), 1e-9)
