from dataclasses import replace

import numpy as np
import phantom
import pytest
from scipy import ndimage

import regpipe
from regpipe.core.grid import Grid
from regpipe.core.kernels.backend import get_numpy_backend
from regpipe.data.stack import ImageStack
from regpipe.registration.similarity.features import estimate_relative_blur
from regpipe.registration.solver.settings import SolverSettings
from regpipe.registration.solver.solve import solve_group


@pytest.fixture(scope="module")
def series():
    return phantom.simulate_series()


@pytest.fixture(scope="module")
def result(series):
    return regpipe.register(**phantom.build_inputs(series))


@pytest.mark.parametrize("scan_count", [2, 3, 7])
def test_mass_effect_is_recovered(scan_count):
    scans = phantom.simulate_series(scan_count)
    before, after = (regpipe.register(**phantom.build_inputs(scans), method=name) for name in ("affine", "solver"))
    assert phantom.compute_landmark_error(before, scans) > 1.5
    assert phantom.compute_landmark_error(after, scans) < 0.25


def test_result_is_independent_of_scan_order(series, result):
    order = [2, 0, 1]
    shuffled = regpipe.register(**phantom.build_inputs([series[index] for index in order]))
    for scan, index in zip(shuffled.scans, order, strict=True):
        change_mm = abs(scan.to_mean.vectors - result.scans[index].to_mean.vectors)  # sums round differently
        assert change_mm.mean() < 0.003
        assert change_mm.max() < 0.1


def test_result_is_independent_of_thread_count(series, result):
    for threads in (1, 3):
        repeated = regpipe.register(**phantom.build_inputs(series), threads=threads)
        np.testing.assert_array_equal(repeated.scans[0].to_mean.vectors, result.scans[0].to_mean.vectors)


def test_mean_space_is_unbiased_and_the_tumor_expands(result):
    peak_point = np.add(phantom.TUMOR_CENTER, (-18, 0, 0))
    displacements = [scan.nonlinear_field(peak_point) - peak_point for scan in result.scans]
    # The velocities sum to zero, so the displacements do to first order. A reference scan would give 3 times the first.
    assert np.linalg.norm(sum(displacements)) < 0.15 * np.linalg.norm(displacements[0])
    first, _, last = (scan.jacobian.data[scan.warped_tumor.data].mean() for scan in result.scans)
    assert first < 0.8 < 1.2 < last


@pytest.mark.parametrize("has_masks", [True, False])
def test_infiltration_displaces_no_tissue(has_masks):
    scans = [phantom.simulate_scan(tumor_mm=radius, seed=radius) for radius in (4, 12)]
    inputs = phantom.build_inputs(scans) | ({} if has_masks else {"tumor_masks": None})
    result = regpipe.register(**inputs)
    assert phantom.compute_landmark_error(result, scans) < (0.15 if has_masks else 0.25)
    if has_masks:
        for scan in result.scans:
            assert scan.warped_tumor.nonzero_ml == pytest.approx(scan.session.tumor_mask.nonzero_ml, rel=0.15)


def test_identical_scans_give_the_identity():
    result = regpipe.register(**phantom.build_inputs([phantom.simulate_scan()] * 2), screening=False)
    assert abs(result.scans[0].to_mean.vectors).max() < 1e-3


def build_noise_stack(seed=0):
    """Two independent noise images, which drive arbitrarily large deformations."""
    images = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=(2, 41, 50, 36)), (0, 2, 2, 2))
    brain_masks = np.ones(images.shape, bool)
    return ImageStack(
        Grid(images.shape[1:], phantom.build_rigid_affine((9, -6, 12))),
        (images / images.std()).astype("f4"),
        brain_masks,
        ~brain_masks,
    )


def test_weak_regularization_does_not_fold():
    for deformation in solve_group(
        build_noise_stack(), get_numpy_backend(), settings=SolverSettings(bending_weight=1e-4, membrane_weight=1e-4)
    ):
        assert 0 < deformation.forward.compute_jacobian().data.min() < 0.3
        assert deformation.inverse.compute_jacobian().data.min() > 0


def test_a_difference_in_slice_thickness_is_measured():
    sharp = build_noise_stack().images[0]
    blur = estimate_relative_blur(
        get_numpy_backend(), np.stack([sharp, ndimage.gaussian_filter1d(sharp, 1, axis=1)]), 2
    )
    np.testing.assert_allclose(blur, [[0, 4, 0], [0, 0, 0]], atol=0.4)


def test_torch_gives_the_same_fields(tensor_backend):
    stack = build_noise_stack()
    shifted = ndimage.shift(stack.images[0], (1.5, -1, 0.5), mode="nearest")
    tumor_masks = stack.tumor_masks.copy()
    tumor_masks[1, 10:18, 20:30, 12:20] = True
    stack = replace(stack, images=np.stack([stack.images[0], shifted]), tumor_masks=tumor_masks)
    for expected, actual in zip(
        solve_group(stack, get_numpy_backend()), solve_group(stack, tensor_backend), strict=True
    ):
        assert abs(expected.forward.vectors).mean() > 0.4
        assert abs(actual.forward.vectors - expected.forward.vectors).mean() < 0.005
        assert abs(actual.inverse.vectors - expected.inverse.vectors).mean() < 0.005
