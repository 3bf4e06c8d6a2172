"""Random series with known velocities, for training networks.

Each is generated in its mean space from the ICBM tissue maps and random textures, and then warped to its scans.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import permutations

import numpy as np
from scipy.ndimage import binary_dilation

from regpipe.core.affine import apply_affine, build_affine
from regpipe.core.displacement import Deformation
from regpipe.core.filters import build_interpolation_matrices, smooth_volume
from regpipe.core.grid import RAS_AFFINE, Grid
from regpipe.core.kernels import cpu
from regpipe.core.kernels.backend import get_numpy_backend
from regpipe.core.resampling import warp_volume
from regpipe.core.velocity import VelocityFields
from regpipe.core.volume import Volume
from regpipe.data.stack import ContrastImages, ImageStack
from regpipe.io import icbm
from regpipe.simulation.flow import solve_potential_flow
from regpipe.simulation.head import TISSUE_INTENSITIES, draw_texture, draw_vector_field

_MAX_DISPLACEMENT_MM = 20
_FIELD_SPACING_MM = 4
BOX = Grid((157, 189, 153), build_affine(shift=(-76, -112, -72)) @ RAS_AFFINE)
_FIELD_GRID = BOX.with_spacing(_FIELD_SPACING_MM)
_MAX_ROTATION_DEGREES = _MAX_TRANSLATION_MM = 3


class Series:
    """A stack of FLAIR scans with isotropic voxels of `spacing` mm, in random order, and its true velocities.

    Unless `aligned`, each scan also has a random rigid motion.
    """

    def __init__(self, rng: np.random.Generator, scan_count: int, spacing: int = 2, aligned: bool = True) -> None:
        self._rng, self._grid = rng, BOX.with_spacing(spacing)
        grid = self._grid
        gray, white, brain = _draw_anatomy(rng, grid)
        csf = (brain - gray - white).clip(0)
        depth = _draw_blob_depth(rng, grid, _draw_voxel(rng, white > 0.7), rng.uniform(8, 32))
        cavity = _draw_cavity(rng, grid, depth) * brain if rng.random() < 0.3 else np.zeros_like(brain)
        self.stages = rng.permutation(np.concatenate([[0, 1], rng.random(scan_count - 2)]))
        """The tumor's progression in each scan, from 0 to 1."""
        tumor = (depth > 0) * brain
        self.truth = _draw_velocities(rng, grid, self.stages, tumor=tumor, cavity=cavity, fluid=csf, brain=brain)
        if not aligned:
            self.truth = self.truth.add_update(np.stack([_draw_rigid_velocity(rng) for _ in range(scan_count)]))
        self._mean_positions = [positions * (_FIELD_SPACING_MM / spacing) for positions in self.truth.integrate(-1)]
        self._tissues, self._brain, self._cavity = (csf, gray, white), brain, cavity

        # Real brains are sharper than the template, and not all scans are FLAIR: a random texture models both.
        self._texture = np.tanh(2 * draw_texture(rng, grid, rng.uniform(3, 8)))
        healthy = rng.uniform(0.7, 1.5) * gray + white + rng.uniform(0, 0.4) * csf
        healthy = healthy + rng.uniform(0.02, 0.15) * self._texture
        lesion = rng.uniform(1.4, 2.4) + rng.uniform(0, 0.3) * draw_texture(rng, grid, 10)
        invasion_mm, has_masks = rng.uniform(0, 10), rng.random() < 0.9
        self._tumor_depths = [depth + invasion_mm * stage * (1 - csf) - 10 * csf for stage in self.stages.tolist()]
        images, brains, tumors = [], [], []
        for index, scan_depth in enumerate(self._tumor_depths):
            brains.append(self._warp_to_scan(brain, index) > 0.5)
            outline = self._warp_to_scan(scan_depth, index) > rng.uniform(-1, 1.5) + draw_texture(rng, grid, 12)
            tumors.append(brains[-1] & has_masks & outline)
            images.append(_acquire_image(rng, self._render_image(index, healthy, lesion), brains[-1], tumors[-1]))
        self.stack = ImageStack(grid, np.stack(images), np.stack(brains), np.stack(tumors))

    def with_contrasts(self, names: Sequence[str]) -> ImageStack:
        """The stack, with the secondary contrasts among `names`."""
        images = {name: self._simulate_contrast(name) for name in names if name != "flair"}
        return replace(self.stack, secondary_images=images)

    def get_tissue_labels(self, index: int) -> np.ndarray:
        """1 for CSF, 2 for gray and 3 for white matter, and 0 in the tumor and outside the brain."""
        labels = 1 + np.argmax([self._warp_to_scan(tissue, index) for tissue in self._tissues], axis=0).astype(np.int32)
        return labels * (self.stack.brain_masks[index] & ~self.stack.tumor_masks[index])

    def _simulate_contrast(self, name: str) -> ContrastImages:
        rng, stack, (csf, gray, white) = self._rng, self.stack, self._tissues
        csf_value, gray_value, lesion_value, rim_value = (
            rng.uniform(0.9, 1.1, 4) * TISSUE_INTENSITIES[name][:4]
        ).tolist()
        healthy = csf_value * csf + gray_value * gray + white + rng.uniform(-0.1, 0.1) * self._texture
        rims = (np.exp(-((depth / 3 - 2) ** 2)) for depth in self._tumor_depths)
        lesions = (lesion_value + (rim_value - lesion_value) * rim for rim in rims)
        images = (self._render_image(index, healthy, lesion, csf_value) for index, lesion in enumerate(lesions))
        return dict(enumerate(map(partial(_acquire_image, rng), images, stack.brain_masks, stack.tumor_masks)))

    def _render_image(
        self, index: int, healthy: np.ndarray, lesion: np.ndarray, cavity_value: float | None = None
    ) -> Volume:
        """The noiseless image of one scan. Without `cavity_value`, a cavity keeps 10% of the signal."""
        image = healthy + (0.5 + self._tumor_depths[index] / 3).clip(0, 1) * (lesion - healthy)
        image += self._cavity * (-0.9 * image if cavity_value is None else cavity_value - image)
        return Volume(self._warp_to_scan(image * self._brain, index), self._grid)

    def _warp_to_scan(self, volume: np.ndarray, index: int) -> np.ndarray:
        """Resample a mean-space volume into the scan at `index`."""
        grid = self._grid
        return cpu.warp_array(volume, self._mean_positions[index], _FIELD_GRID.inverse @ grid.affine, grid.shape)


def simulate_series(rng: np.random.Generator, scan_count: int, spacing: int = 2) -> tuple[ImageStack, VelocityFields]:
    series = Series(rng, scan_count, spacing)
    return series.stack, series.truth


def _draw_rigid_velocity(rng: np.random.Generator) -> np.ndarray:
    """The velocity field of a rotation about the grid's center and a translation."""
    offsets = np.indices(_FIELD_GRID.shape).T - (np.array(_FIELD_GRID.shape) - 1) / 2
    rotation = np.radians(rng.uniform(-1, 1, 3) * _MAX_ROTATION_DEGREES)
    translation = rng.uniform(-1, 1, 3) * _MAX_TRANSLATION_MM
    return (np.cross(rotation, offsets) + translation / _FIELD_SPACING_MM).T.astype(np.float32)


@cache
def _load_tissue_maps(spacing: int) -> list[Volume]:
    maps = (icbm.load_gray_matter(), icbm.load_white_matter(), icbm.load_brain_mask())
    return [smooth_volume(volume, spacing / 3, volume.grid.with_spacing(spacing)) for volume in maps]


def _draw_anatomy(rng: np.random.Generator, grid: Grid) -> list[np.ndarray]:
    """The gray matter, white matter and brain fractions of a head of random size and shape."""
    center = BOX.get_corners().mean(axis=1).reshape(3, 1, 1, 1)
    scales = rng.uniform(1.03, 1.2, (3, 1, 1, 1))
    points = center + (_FIELD_GRID.get_points() - center) * scales + 2 * draw_vector_field(rng, _FIELD_GRID, 24)
    maps = _load_tissue_maps(round(grid.spacing[0]))
    positions = apply_affine(maps[0].grid.inverse, points)
    return [cpu.warp_array(volume.data, positions, _FIELD_GRID.inverse @ grid.affine, grid.shape) for volume in maps]


def _draw_blob_depth(rng: np.random.Generator, grid: Grid, center: np.ndarray, radius_mm: float) -> np.ndarray:
    """The approximate signed depth in mm of an irregular ball around the voxel `center`; negative outside."""
    scales = rng.uniform(0.75, 1.3, 3) * grid.spacing
    axes = zip(np.ogrid[tuple(map(slice, grid.shape))], center, scales, strict=True)
    distance = np.sqrt(sum((((axis - origin) * scale) ** 2).astype(np.float32) for axis, origin, scale in axes))
    return radius_mm - distance + 0.15 * radius_mm * draw_texture(rng, grid, 16)


def _draw_voxel(rng: np.random.Generator, mask: np.ndarray) -> np.ndarray:
    return np.asarray(rng.choice(np.argwhere(mask)))


def _draw_cavity(rng: np.random.Generator, grid: Grid, depth: np.ndarray) -> np.ndarray:
    """The voxel fractions of a resection cavity at the tumor's edge."""
    return (_draw_blob_depth(rng, grid, _draw_voxel(rng, abs(depth) < 4), rng.uniform(6, 16)) / 2).clip(0, 1)


def _draw_velocities(
    rng: np.random.Generator, grid: Grid, stages: np.ndarray, **fractions: np.ndarray
) -> VelocityFields:
    """Tumor expansion and cavity collapse, absorbed by the ventricles and tissue, plus a distortion per scan."""
    tumor, cavity, csf, brain = (
        smooth_volume(Volume(fractions[name], grid), 2.5, _FIELD_GRID).data
        for name in ("tumor", "cavity", "fluid", "brain")
    )
    interior = (2 * smooth_volume(Volume(brain, _FIELD_GRID), 6).data - 1).clip(0)
    ventricles = csf * interior**4
    ventricle_fraction = rng.uniform(0, 0.6)
    sink = ventricle_fraction * ventricles / ventricles.sum() + (1 - ventricle_fraction) * brain / brain.sum()
    expansion = tumor * np.exp(0.4 * draw_texture(rng, _FIELD_GRID, 24))
    mobility = 1 - rng.uniform(0.3, 1) * (1 - interior)  # the skull restrains the outer brain

    def solve_flow(source: np.ndarray, max_displacement_mm: float) -> np.ndarray:
        flow = mobility * solve_potential_flow(source - source.sum() * sink, rng.uniform(30, 200) / _FIELD_SPACING_MM)
        return flow * float(max_displacement_mm / _FIELD_SPACING_MM / (np.linalg.norm(flow, axis=0).max() + 1e-9))

    radius_mm = _FIELD_SPACING_MM * np.cbrt(tumor.sum() / 4.2)
    growth = solve_flow(expansion, min(_MAX_DISPLACEMENT_MM, 0.9 * radius_mm) * rng.random() ** 0.7)
    growth += solve_flow(cavity, -rng.uniform(0, 8)) + solve_flow(ventricles, rng.uniform(-1, 1.5))
    drift = rng.uniform(0.1, 0.8) / _FIELD_SPACING_MM
    values = [t * growth + drift * draw_vector_field(rng, _FIELD_GRID, rng.uniform(16, 50)) for t in stages.tolist()]
    zeros = VelocityFields.zeros(len(stages), _FIELD_GRID, get_numpy_backend())
    return zeros.add_update(np.stack(values).astype(np.float32))


def _acquire_image(rng: np.random.Generator, noiseless: Volume, brain: np.ndarray, tumor: np.ndarray) -> np.ndarray:
    """Apply a random gamma, bias field, slice direction, thickness and noise; then z-score and skull-strip."""
    grid = noiseless.grid
    signal = noiseless.data.clip(1e-3) ** rng.uniform(0.7, 1.4) * np.exp(0.05 * draw_texture(rng, grid, 60))
    voxel_mm = np.maximum(grid.spacing, np.roll([rng.choice([1, 1, 3, 4, 5, 6]), 1, 1], rng.choice([0, 0, 0, 1, 2])))
    slices = smooth_volume(noiseless.with_data(signal), voxel_mm / 3, grid.with_spacing(voxel_mm))
    noise = rng.uniform(0.02, 0.12) / grid.spacing[0] ** 1.5 * rng.standard_normal(slices.grid.shape, np.float32)
    image = cpu.apply_separable(slices.data + noise, build_interpolation_matrices(slices.grid, grid))
    normal = image[brain & ~tumor]
    return (image - normal.mean()) / normal.std() * brain


def compute_landmark_errors(
    stack: ImageStack, truth: VelocityFields, deformations: Sequence[Deformation]
) -> dict[str, float]:
    """The mean target registration error in mm of normal-appearing tissue, over ordered pairs of scans.

    "near" is within about 15 mm of a tumor, and "far" the rest; a series without tumor masks has no "near".
    """
    fields = [deformation.forward for deformation in truth.to_deformations()]
    normal, tumor = (
        [warp_volume(Volume(masks[index], stack.grid), field, _FIELD_GRID).data for index, field in enumerate(fields)]
        for masks in (stack.brain_masks & ~stack.tumor_masks, stack.tumor_masks)
    )
    valid, near = np.all(normal, axis=0), binary_dilation(np.any(tumor, axis=0), iterations=16 // _FIELD_SPACING_MM)
    pairs = permutations(zip(deformations, (field.compute_positions()[:, valid] for field in fields), strict=True), 2)
    errors = np.linalg.norm([b.forward(a.inverse(start)) - end for (a, start), (b, end) in pairs], axis=1)
    regions = {"near": near[valid], "far": ~near[valid]}
    return {name: float(errors[:, region].mean()) for name, region in regions.items() if region.any()}
