"""Registration without tumor masks."""

import nibabel as nib
import numpy as np
import phantom
import pytest

import regpipe
from regpipe.core.grid import Grid
from regpipe.core.kernels.backend import get_numpy_backend
from regpipe.data.stack import ImageStack
from regpipe.registration.solver.solve import solve_group


def register_without_masks(scans, tumor_masks=None, **options):
    return regpipe.register(**phantom.build_inputs(scans) | {"tumor_masks": tumor_masks}, **options)


def compute_lesion_distance_mm(scan):
    """For each voxel of the mean space, the distance in the scan from the lesion's center."""
    points = scan.to_mean(scan.grid.get_points())
    return np.linalg.norm(points - phantom.TUMOR_CENTER.reshape(3, 1, 1, 1), axis=0)


def darken_lesion(scan):
    data = scan.image.get_fdata() - 150 * scan.tumor.get_fdata()
    scan.image = nib.Nifti1Image(data.astype("f4"), scan.image.affine)
    return scan


@pytest.mark.parametrize(
    ("radii", "modify_scan"), [((4, 10), lambda scan: scan), ((10, 15), darken_lesion)], ids=["bright", "dark"]
)
def test_an_infiltrating_lesion_is_detected_and_keeps_its_volume(radii, modify_scan):
    result = register_without_masks(
        [modify_scan(phantom.simulate_scan(tumor_mm=radius, seed=radius)) for radius in radii]
    )
    for scan, radius in zip(result.scans, radii, strict=True):
        warped_ml = (compute_lesion_distance_mm(scan) < radius).sum() * scan.grid.voxel_ml
        assert warped_ml == pytest.approx(4 / 3 * np.pi * radius**3 / 1000, rel=0.15)
        assert compute_lesion_distance_mm(scan)[scan.unmatched.data].max(initial=0) < radius + 3
        assert scan.warped_tumor.nonzero_ml == 0
    last = result.scans[-1]
    assert last.unmatched.data[compute_lesion_distance_mm(last) < radii[-1] - 1].mean() > 0.95


@pytest.mark.parametrize("method", ["solver", "groupnet"])
def test_mass_effect_is_recovered_about_as_well_as_with_masks(method):
    scans = phantom.simulate_series()
    masked, result = regpipe.register(**phantom.build_inputs(scans)), register_without_masks(scans, method=method)
    assert phantom.compute_landmark_error(result, scans) < 1.1 * phantom.compute_landmark_error(masked, scans)
    assert result.scans[-1].unmatched.nonzero_ml == pytest.approx(masked.scans[-1].warped_tumor.nonzero_ml, rel=0.1)


def test_an_expanding_lesion_has_correspondence():
    scans = [
        phantom.simulate_scan(displacement_mm, tumor_mm=8, seed=seed) for seed, displacement_mm in enumerate((0, 2.55))
    ]  # to 10 mm
    first, last = register_without_masks(scans).scans
    assert first.unmatched.nonzero_ml == last.unmatched.nonzero_ml == 0
    sphere = compute_lesion_distance_mm(first) < 8
    assert last.jacobian.data[sphere].sum() / first.jacobian.data[sphere].sum() == pytest.approx((10 / 8) ** 3, rel=0.1)


@pytest.mark.parametrize("tumor_mm", [0, 12])
def test_unchanged_tissue_is_not_masked(tumor_mm):
    scans = [phantom.simulate_scan(tumor_mm=tumor_mm, seed=seed, gain=1 + seed) for seed in range(2)]
    assert [scan.unmatched.nonzero_ml for scan in register_without_masks(scans).scans] == [0, 0]


def test_only_scans_without_a_mask_are_searched():
    scans = [phantom.simulate_scan(tumor_mm=radius, seed=radius) for radius in (0, 7, 12)]
    result = register_without_masks(scans, [scans[0].tumor, scans[1].tumor, None])
    empty, masked, unmasked = (scan.unmatched for scan in result.scans)
    assert empty is None
    assert masked is None
    assert unmasked.nonzero_ml == pytest.approx(4 / 3 * np.pi * 1.2**3, rel=0.25)
    assert phantom.compute_landmark_error(result, scans) < 0.15
    assert register_without_masks(scans, method="affine").scans[-1].unmatched is None


def test_a_new_lesion_in_uniform_tissue_is_detected_on_each_backend(tensor_backend):
    grid = Grid((36, 42, 32), phantom.build_rigid_affine((9, -6, 12)) @ np.diag([2, 2, 2, 1]))
    sphere = np.linalg.norm(np.indices(grid.shape) - 15, axis=0) < 6
    images = np.stack([0 * sphere, (sphere - sphere.mean()) / sphere.std()]).astype("f4")
    brain_masks = np.ones(images.shape, bool)
    for backend in (get_numpy_backend(), tensor_backend):
        first, last = solve_group(ImageStack(grid, images, brain_masks, ~brain_masks, unmasked_indices=(0, 1)), backend)
        assert not first.noncorrespondence.data.any()
        assert (last.noncorrespondence.data != sphere).sum() < 0.15 * sphere.sum()
        assert abs(last.forward.vectors).max() < 0.05
