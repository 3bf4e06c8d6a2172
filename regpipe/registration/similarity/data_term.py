"""The data term: robust squared differences between each warped scan's local contrast and the group mean."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from regpipe.core.affine import build_affine
from regpipe.core.filters import build_gaussian_matrices
from regpipe.core.grid import Grid
from regpipe.core.kernels.backend import Array, Backend
from regpipe.core.velocity import VelocityFields
from regpipe.data.stack import CSF_Z_THRESHOLD, ImageStack
from regpipe.registration.similarity.features import (
    TUMOR_MARGIN_MM,
    compute_features,
    compute_normal_tissue_mask,
    estimate_relative_blur,
)
from regpipe.registration.similarity.linearization import (
    LinearizedDataTerm,
    PyramidLevel,
    linearize_data_term,
    sum_data_terms,
)
from regpipe.registration.similarity.rigid_offsets import RigidOffsets

_INITIAL_VARIANCE = 0.3
_FRACTION_SPACING_MM = 4
_BLUR_TOLERANCE = 1 / 16  # in squared voxels; differences up to this also come from contrast and noise
_BLUR_FRACTION = 0.75  # equalizing fully would discard the sharp scans' detail


class DataTerm:
    """Call `set_level` per pyramid level, then `linearize` per iteration. The other methods use the latest call."""

    def __init__(self, stack: ImageStack, backend: Backend, tumor_margin_mm: float = TUMOR_MARGIN_MM) -> None:
        self._backend, self._grid, self._scan_count = backend, stack.grid, len(stack.images)
        images = backend.to_device(stack.images)
        downsample = backend.build_filter(
            build_gaussian_matrices(stack.grid, stack.grid.with_spacing(_FRACTION_SPACING_MM), _FRACTION_SPACING_MM / 2)
        )

        def compute_masks(scan: int) -> tuple[Array, Array]:
            brain, tumor = (
                backend.xp.asarray(masks[scan], device=backend.device)
                for masks in (stack.brain_masks, stack.tumor_masks)
            )
            normal = compute_normal_tissue_mask(backend, brain, stack.tumor_masks[scan], stack.grid, tumor_margin_mm)
            csf = ((-images[scan] if stack.has_bright_csf else images[scan]) < CSF_Z_THRESHOLD) & normal
            return normal, backend.xp.stack([downsample(mask) for mask in (tumor, csf, brain)])

        def get_masks(scan: int) -> tuple[Array, Array]:
            return stack.memoize(scan, ("masks", backend, tumor_margin_mm), lambda: compute_masks(scan))

        normal_masks, self._tissue_fractions = zip(*backend.map(get_masks, self._scan_count), strict=True)
        self._channels, self._compares_primary = [], stack.compares_primary
        if stack.compares_primary:
            self._channels.append(
                _Channel(
                    backend, stack, ("primary", tumor_margin_mm), list(range(self._scan_count)), images, normal_masks
                )
            )
        for name, contrast in stack.secondary_images.items():
            secondary = [backend.to_device(image) for image in contrast.values()]
            valid_masks = [
                normal_masks[scan] & backend.xp.isfinite(image) for scan, image in zip(contrast, secondary, strict=True)
            ]
            filled = [backend.xp.where(mask, image, 0) for mask, image in zip(valid_masks, secondary, strict=True)]
            self._channels.append(
                _Channel(backend, stack, (name, tumor_margin_mm), list(contrast), filled, valid_masks)
            )

    def set_level(self, level: PyramidLevel) -> Grid:
        """Compute the level's features, and return its control point grid."""
        self._level = replace(level, spacing_mm=max(level.spacing_mm, round(self._grid.spacing[0])))
        for channel in self._channels:
            channel.set_level(self._level)
        return self._grid.with_spacing(level.control_spacing_mm)

    def linearize(self, velocities: VelocityFields) -> LinearizedDataTerm:
        self.positions = velocities.integrate()
        terms = [(channel.scan_indices, channel.linearize(self.positions)) for channel in self._channels]
        return sum_data_terms(self._backend, terms, self._scan_count)

    def sample_tissue_fractions(self) -> Array:
        """(scans, 3, *control points): the warped fractions of tumor, CSF and brain."""
        sample, scale = self._backend.kernels.sample_points, self._level.control_spacing_mm / _FRACTION_SPACING_MM
        pairs = zip(self._tissue_fractions, self.positions, strict=True)
        return self._backend.xp.stack([sample(fractions, scale * positions) for fractions, positions in pairs])

    def equalize_blur(self) -> None:
        """At subsequent levels, blur each image towards the one of its contrast with the thickest slices."""
        for channel in self._channels:
            channel.equalize_blur()

    def enable_rigid_offsets(self) -> None:
        """At subsequent levels, optimize a rigid offset per secondary image, if the primary contrast is compared."""
        for channel in self._channels[1:] if self._compares_primary else ():
            channel.rigid_offsets = RigidOffsets(self._backend, len(channel.scan_indices), self._grid)


class _Channel:
    """One contrast of the scans at `scan_indices`, with its own blur and residual variance, valid inside `masks`."""

    def __init__(
        self,
        backend: Backend,
        stack: ImageStack,
        cache_key: Hashable,
        scan_indices: list[int],
        images: Sequence[Array],
        masks: Sequence[Array],
    ) -> None:
        self._backend, self._grid, self._images, self._masks = backend, stack.grid, images, masks
        self._memoize, self._cache_key, self.scan_indices = stack.memoize, cache_key, scan_indices
        self._blur = np.zeros((len(scan_indices), 3))
        self.rigid_offsets: RigidOffsets | None = None

    def set_level(self, level: PyramidLevel) -> None:
        backend, grid, image_count = self._backend, self._grid.with_spacing(level.spacing_mm), len(self._images)

        def get_features(row: int) -> Array:
            blur = self._blur[row]
            compute = partial(compute_features, backend, self._images[row], self._masks[row], self._grid, grid, blur)
            key = (self._cache_key, backend, level.spacing_mm, *blur)
            return self._memoize(self.scan_indices[row], key, compute)

        self._features = backend.map(get_features, image_count)
        self._warped = backend.xp.empty((image_count, *grid.shape), dtype=backend.xp.float32, device=backend.device)
        self._level, self._variance = level, _INITIAL_VARIANCE
        if self.rigid_offsets:
            self.rigid_offsets.set_control_grid(self._grid.with_spacing(level.control_spacing_mm))

    def linearize(self, positions: Sequence[Array]) -> LinearizedDataTerm:
        """`positions` has an entry for every scan of the stack."""
        backend, level, control_shape = self._backend, self._level, tuple(positions[0].shape[1:])
        stride, warp = level.control_spacing_mm // level.spacing_mm, backend.kernels.warp_array
        positions = [positions[scan] for scan in self.scan_indices]
        if self.rigid_offsets:
            positions = backend.xp.stack(positions) + self.rigid_offsets.compute_displacements()
        for row, (image, indices) in enumerate(zip(self._features, positions, strict=True)):
            self._warped[row] = warp(image, stride * indices, build_affine(1 / stride), tuple(image.shape), np.nan)
        linearized, self._variance = linearize_data_term(backend, self._warped, self._variance, control_shape, level)
        return self.rigid_offsets.update_parameters(linearized) if self.rigid_offsets else linearized

    def equalize_blur(self) -> None:
        spacing = self._level.spacing_mm
        required = self._blur + estimate_relative_blur(self._backend, self._warped, spacing)
        blur = _BLUR_FRACTION * (required - required.min(axis=0) - _BLUR_TOLERANCE * spacing**2).clip(0)
        self._blur = _quantize_blur(blur, (spacing / 4) ** 2)


def _quantize_blur(blur: np.ndarray, base_variance: float) -> np.ndarray:
    """Round the next level's total variance to steps of sqrt(2), so that a scan's groups can share its features.

    That changes a standard deviation by at most 9%.
    """
    return base_variance * (2 ** (np.round(2 * np.log2(1 + blur / base_variance)) / 2) - 1)
