"""A textured head in closed form, for sampling on any grid, under any rigid transform and a known deformation."""

import gzip
from dataclasses import dataclass
from itertools import permutations

import nibabel as nib
import numpy as np
from scipy.spatial.transform import Rotation

RADII = np.array([44.0, 54.0, 38.0])
TUMOR_CENTER = np.array([17.0, 10.0, 4.0])
_rng = np.random.default_rng(7)
_WAVE_VECTORS, _PHASES = _rng.normal(0, 0.28, (24, 3)), _rng.uniform(0, 2 * np.pi, 24)


def build_rigid_affine(degrees=(0, 0, 0), shift=(0, 0, 0)):
    return nib.affines.from_matvec(Rotation.from_rotvec(degrees, degrees=True).as_matrix(), np.array(shift, float))


def build_centered_affine(shape, axes, center=(0, 0, 0)):
    """The affine of a file whose voxel steps are the columns of `axes`."""
    return nib.affines.from_matvec(np.array(axes, float), center - np.array(axes) @ (np.array(shape) - 1) / 2)


SHAPE = (58, 70, 50)
OBLIQUE_AFFINE = build_centered_affine(SHAPE, build_rigid_affine((9, -6, 12))[:3, :3] @ np.diag([-2.0, 2.0, 2.2]))


def invert_mass_effect(points, push_mm):
    """The undeformed positions of (..., 3) points. The displacement peaks 18 mm from the tumor's center."""
    offset = (points - TUMOR_CENTER) / 18
    return points - push_mm * offset * np.exp((1 - (offset**2).sum(-1, keepdims=True)) / 2)


@dataclass
class PhantomScan:
    image: nib.Nifti1Image
    brain: nib.Nifti1Image
    tumor: nib.Nifti1Image
    labels: nib.Nifti1Image
    landmarks: np.ndarray  # (3, n) in RAS mm, in normal tissue near the tumor


def simulate_scan(
    push_mm=0.0, tumor_mm=7.0, pose=None, affine=OBLIQUE_AFFINE, shape=SHAPE, seed=0, noise=3.0, gain=1.0
):
    pose = np.eye(4) if pose is None else pose
    voxels = np.moveaxis(np.indices(shape), 0, -1)
    points = invert_mass_effect(nib.affines.apply_affine(np.linalg.inv(pose) @ affine, voxels), push_mm)
    brain = np.linalg.norm(points / RADII, axis=-1) < 1
    tumor = np.linalg.norm(points - TUMOR_CENTER, axis=-1) < tumor_mm
    texture = np.cos(points @ _WAVE_VECTORS.T + _PHASES).sum(-1)
    image = 120 + 6 * texture + 90 * tumor + np.random.default_rng(seed).normal(0, noise, shape)
    labels = (1 + (texture > 0)) * (brain & ~tumor)

    landmarks = np.random.default_rng(1).uniform(-RADII, RADII, (3000, 3))
    distance = np.linalg.norm(landmarks - TUMOR_CENTER, axis=1)
    landmarks = landmarks[(np.linalg.norm(landmarks / RADII, axis=1) < 0.85) & (distance > 15) & (distance < 30)]
    displaced = landmarks.copy()
    for _ in range(60):
        displaced += 0.7 * (landmarks - invert_mass_effect(displaced, push_mm))
    arrays = [(gain * image * brain).astype("f4"), brain.astype("u1"), tumor.astype("u1"), labels.astype("u1")]
    images = (nib.Nifti1Image(array, affine) for array in arrays)
    return PhantomScan(*images, nib.affines.apply_affine(pose, displaced).T)


def simulate_series(scan_count=3, **options):
    """A series on one grid whose tumor displaces tissue by 5 mm and infiltrates 5 mm."""
    stages = enumerate(np.linspace(0, 1, scan_count))
    return [simulate_scan(5 * stage, 7 + 5 * stage, seed=seed, gain=1 + seed, **options) for seed, stage in stages]


def build_inputs(scans):
    """The keyword arguments of `regpipe.register`."""
    images, brains, tumors = zip(*((item.image, item.brain, item.tumor) for item in scans), strict=True)
    return {"scans": images, "brain_masks": brains, "tumor_masks": tumors}


def save_scans(scans, directory):
    """Write the scans, and return the arguments of `regpipe register` that name them."""
    command_arguments = []
    for option, kind in (((), "image"), (("--brain-masks",), "brain"), (("--tumor-masks",), "tumor")):
        paths = [directory / f"t{index}_{kind}.nii.gz" for index in range(len(scans))]
        for item, path in zip(scans, paths, strict=True):
            nib.save(getattr(item, kind), path)
        command_arguments += [*option, *map(str, paths)]
    return command_arguments


def compute_landmark_error(result, scans):
    """The mean error in mm over all ordered pairs of scans."""
    pairs = permutations(zip(result.scans, scans, strict=True), 2)
    errors = [
        target.to_mean(source.from_mean(start.landmarks)) - end.landmarks for (source, start), (target, end) in pairs
    ]
    return np.linalg.norm(errors, axis=1).mean()


def read_decompressed(path):
    """A file's bytes, without the compression that may differ between two writes of the same image."""
    return gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
