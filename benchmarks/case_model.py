"""The models of tumor growth and of acquisition behind the benchmark cases. They share no code with regpipe.

Volumes have `SHAPE` voxels of 1 mm, with axes along R, A and S. Points are (3, ...) voxel indices. Velocity fields are
(3, ...) in mm per unit time, on a 2 mm grid. Published figures depend on the data types, and on the order in which
random numbers are drawn.
"""

from collections.abc import Callable
from pathlib import Path

import nibabel as nib
import numpy as np
from scipy import ndimage
from scipy.sparse.linalg import LinearOperator, cg

SHAPE = (176, 224, 176)
NEAR_MM = 15
LANDMARKS_PER_REGION = 1500
VELOCITY_GRID = np.s_[::2, ::2, ::2]

_INTEGRATION_STEPS = 8
_NOISE_SPACING_MM = 4
_CSF_THRESHOLD = 0.55  # of the brain's median intensity
_CSF_SINK_FRACTION, _TISSUE_SINK_FRACTION = 0.4, 0.6
_FWHM_PER_SIGMA = 2.355


def load_anatomy(image_path: Path, labels_path: Path) -> tuple[np.ndarray, np.ndarray]:
    """A skull-stripped 1 mm image divided by its median, and its tumor mask, centered on the brain's bounding box."""
    image, labels = (
        nib.as_closest_canonical(nib.load(path)).get_fdata(dtype=np.float32) for path in (image_path, labels_path)
    )
    (bounding_box,) = ndimage.find_objects((image > 0).astype(np.uint8))
    offset = [(extent.start + extent.stop - size) // 2 for extent, size in zip(bounding_box, SHAPE, strict=True)]
    image, labels = (ndimage.affine_transform(data, np.eye(3), offset, SHAPE, order=0) for data in (image, labels))
    if not (labels[image > 0] > 0).any():
        raise SystemExit(f"{labels_path}: has no tumor in the brain of {image_path}")
    return image.clip(0) / np.median(image[image > 0]), labels > 0


def draw_smooth_noise(rng: np.random.Generator, sigma_mm: float) -> np.ndarray:
    """A volume of white noise, smoothed by a Gaussian of `sigma_mm` and scaled to unit variance."""
    white_noise = rng.standard_normal(np.array(SHAPE) // _NOISE_SPACING_MM).astype(np.float32)
    smoothed = ndimage.gaussian_filter(white_noise, sigma_mm / _NOISE_SPACING_MM, mode="wrap")
    return ndimage.zoom(smoothed / smoothed.std(), _NOISE_SPACING_MM, order=1)


def compute_mass_effect_velocity(image: np.ndarray, brain_mask: np.ndarray, tumor_mask: np.ndarray) -> np.ndarray:
    """The gradient of the solution of Poisson's equation, with sources in the tumor and zero flux through the skull.

    The sinks are the ventricles and deep sulci, and all normal tissue.
    """
    domain = ndimage.binary_dilation(brain_mask, iterations=4)[VELOCITY_GRID]
    is_deep, is_dark = (
        ndimage.distance_transform_edt(brain_mask) > 6,
        ndimage.gaussian_filter(image, 1) < _CSF_THRESHOLD,
    )
    csf_mask, tissue_mask = (is_deep & is_dark & ~tumor_mask)[VELOCITY_GRID], domain & ~tumor_mask[VELOCITY_GRID]
    sinks = _CSF_SINK_FRACTION * csf_mask / csf_mask.sum() + _TISSUE_SINK_FRACTION * tissue_mask / tissue_mask.sum()
    sources = (tumor_mask & brain_mask)[VELOCITY_GRID].astype(float)
    open_faces = [domain & np.roll(domain, -1, axis) for axis in range(3)]

    def compute_face_fluxes(potential: np.ndarray, axis: int) -> tuple[np.ndarray, np.ndarray]:
        """Through each voxel's upper and lower face along `axis`."""
        potential = potential.reshape(domain.shape)
        upper_flux = open_faces[axis] * (np.roll(potential, -1, axis) - potential)
        return upper_flux, np.roll(upper_flux, 1, axis)

    def apply_system_matrix(potential: np.ndarray) -> np.ndarray:
        """The negative Laplacian. It is singular with these boundary conditions, hence the small diagonal term."""
        laplacian = sum(np.subtract(*compute_face_fluxes(potential, axis)) for axis in range(3))
        return 1e-7 * potential - laplacian.ravel()

    system_matrix = LinearOperator((domain.size, domain.size), apply_system_matrix)
    potential, _ = cg(system_matrix, (sources.sum() * sinks - sources).ravel(), rtol=1e-3)
    components = [np.add(*compute_face_fluxes(potential, axis)) / 2 for axis in range(3)]
    return ndimage.gaussian_filter(np.stack(components), 1, axes=(1, 2, 3)).astype(np.float32)


def sample_field(field: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Trilinear samples of a vector field on the 2 mm grid."""
    indices = points / 2
    return np.stack([ndimage.map_coordinates(component, indices, order=1, mode="nearest") for component in field])


def advect_points(velocity: np.ndarray, points: np.ndarray, duration: float) -> np.ndarray:
    """Integrate the points' trajectories by the midpoint method. A negative `duration` gives the inverse map."""
    time_step = duration / _INTEGRATION_STEPS
    for _ in range(_INTEGRATION_STEPS if duration else 0):
        midpoints = points + time_step / 2 * sample_field(velocity, points)
        points = points + time_step * sample_field(velocity, midpoints)
    return points


def compute_source_indices(inverse_map: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """(3, *SHAPE) indices at which to sample a volume: `inverse_map` on a 2 mm grid, interpolated to the voxels."""
    control_points = 2 * np.indices(np.array(SHAPE) // 2 + 1, np.float32)
    return sample_field(inverse_map(control_points), np.indices(SHAPE, np.float32))


def find_flow_duration(velocity: np.ndarray, tumor_mask: np.ndarray, shift_mm: float) -> float:
    """The duration for which the 95th percentile of the displacement of the tumor's boundary is `shift_mm`."""
    if not shift_mm:
        return 0.0
    boundary = np.array(np.nonzero(tumor_mask ^ ndimage.binary_erosion(tumor_mask)), np.float32)
    duration = shift_mm / abs(velocity).max()
    for _ in range(8):
        distances = np.linalg.norm(advect_points(velocity, boundary, duration) - boundary, axis=0)
        duration *= shift_mm / np.percentile(distances, 95)
    return float(duration)


def simulate_acquisition(
    image: np.ndarray,
    slice_mm: int,
    rng: np.random.Generator,
    draw_noise: Callable[[np.random.Generator, float], np.ndarray] = draw_smooth_noise,
) -> np.ndarray:
    """Apply a random gamma and bias field, acquire axial slices with Rician noise, and interpolate back to 1 mm."""
    signal = image.clip(0) ** rng.uniform(0.75, 1.3)
    signal *= np.exp(0.04 * draw_noise(rng, 30))

    voxel_centers, slice_centers = np.arange(SHAPE[2]), np.arange(rng.uniform(0, slice_mm - 1), SHAPE[2], slice_mm)
    profiles = np.exp(-0.5 * (np.subtract.outer(voxel_centers, slice_centers) / (slice_mm / _FWHM_PER_SIGMA)) ** 2)
    slices = signal @ (profiles / profiles.sum(axis=0)).astype(np.float32)

    real_noise, imaginary_noise = rng.standard_normal((2, *slices.shape), np.float32) * rng.uniform(0.035, 0.06)
    interpolation_matrix = [np.interp(voxel_centers, slice_centers, unit) for unit in np.eye(len(slice_centers))]
    return np.hypot(slices + real_noise, imaginary_noise) @ np.array(interpolation_matrix, np.float32)


def add_clinical_variation(image: np.ndarray, brain_mask: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Add what one real session has and the next lacks: texture, small bright lesions, and a motion ghost."""
    texture = ndimage.gaussian_filter(rng.standard_normal(SHAPE, np.float32), 2)
    lesions = (draw_smooth_noise(rng, 4) - 2.8).clip(0, 0.4) * (image > _CSF_THRESHOLD)
    ghost = np.roll(image, rng.integers(20, 60), axis=rng.integers(2))
    return image * (1 + 0.03 * texture / texture.std()) + (lesions + 0.04 * ghost) * brain_mask


def draw_landmarks(brain_mask: np.ndarray, lesion_mask: np.ndarray, rng: np.random.Generator) -> dict[str, np.ndarray]:
    """(3, n) points in normal tissue, within `NEAR_MM` of the lesion ("near") and beyond ("far")."""
    lesion_distance = ndimage.distance_transform_edt(~lesion_mask)
    is_eligible = (lesion_distance > 1) & (ndimage.distance_transform_edt(brain_mask) > 3)
    return {
        region: rng.choice(np.argwhere(is_eligible & mask), LANDMARKS_PER_REGION).T.astype(np.float32)
        for region, mask in (("near", lesion_distance <= NEAR_MM), ("far", lesion_distance > NEAR_MM))
    }
