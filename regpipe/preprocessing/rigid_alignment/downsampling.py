"""The low-resolution images that the rigid alignment matches."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from regpipe.core.filters import smooth_volume
from regpipe.core.grid import Grid
from regpipe.core.kernels.backend import get_numpy_backend
from regpipe.core.local_contrast import compute_local_contrast
from regpipe.core.threads import parallel_map
from regpipe.core.volume import Volume
from regpipe.data.session import Session

_SAMPLES_PER_AXIS = 28  # across the cube root of the brain's volume: 4 mm for an adult
_VOXELS_PER_SAMPLE = 3.5  # per axis; more would only cost time
_MIN_MEDIAN_CONTRAST = 0.25
_MIN_SIGNAL_TO_NOISE = 1.5


@dataclass(frozen=True)
class DownsampledScan:
    """One session on a coarse isotropic grid."""

    outline: Volume  # the smoothed, skull-stripped image, for a wide capture range
    texture: Volume  # local contrast in normal tissue and NaN elsewhere, which the masks' edges do not affect
    brain_fraction: Volume
    centroid: np.ndarray
    has_anatomy: bool

    @property
    def search_grid(self) -> Grid:
        """A sparser grid, which suffices to rank initializations."""
        return self.texture.grid.with_spacing(2 * self.texture.grid.spacing)


def downsample_sessions(sessions: Sequence[Session]) -> list[DownsampledScan]:
    """Downsample all sessions to one spacing."""
    largest_ml = max(session.normalized.brain_mask.nonzero_ml for session in sessions)
    # At a spacing below the voxel size, staircase artifacts would count as anatomy.
    voxel_mm = max(float(np.median(session.image.grid.spacing)) for session in sessions)
    spacing = max(10 * largest_ml ** (1 / 3) / _SAMPLES_PER_AXIS, 1.5 * voxel_mm)
    return parallel_map(lambda session: _downsample_session(session, spacing), sessions)


def _downsample_session(session: Session, spacing: float) -> DownsampledScan:
    scan, strides = session.normalized, np.maximum(spacing / _VOXELS_PER_SAMPLE / session.image.grid.spacing, 1)
    image, brain, tumor = (v.subsample(strides.astype(int)) for v in (scan.image, scan.brain_mask, scan.tumor_mask))
    grid, normal_mask = image.grid.with_spacing(spacing), image.with_data(brain.data & ~tumor.data)
    weights = smooth_volume(normal_mask, spacing / 2, grid).data
    sums = smooth_volume(image.with_data(image.data.clip(-3, 3) * normal_mask.data), spacing / 2, grid).data
    means, is_valid = sums / (weights + 1e-6), weights > 0.5
    contrast = compute_local_contrast(get_numpy_backend(), means, weights, grid, 2 * spacing, 0.2)
    # Anatomy survives the smoothing, unlike white noise, and covers the whole brain, unlike a lesion.
    noise_sigma = np.minimum(image.grid.spacing / (np.sqrt(np.pi) * spacing), 1).prod() ** 0.5
    exceeds_noise = is_valid.any() and means[is_valid].std() > _MIN_SIGNAL_TO_NOISE * noise_sigma
    has_anatomy = bool(exceeds_noise and np.median(abs(contrast[is_valid])) > _MIN_MEDIAN_CONTRAST)

    brain_fraction = smooth_volume(brain, spacing / 2, grid)
    outline = smooth_volume(Volume(sums / 2 + 2 * brain_fraction.data, grid), spacing)
    centroid = grid.get_points().reshape(3, -1) @ brain_fraction.data.ravel() / brain_fraction.data.sum()
    texture = Volume(np.where(is_valid, contrast, np.float32("nan")), grid)
    return DownsampledScan(outline, texture, brain_fraction, centroid, has_anatomy)
