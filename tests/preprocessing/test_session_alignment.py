import nibabel as nib
import numpy as np
import phantom
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from preprocessing.phantom_sessions import edit_image, read_phantom

import regpipe
from regpipe.core.affine import build_affine
from regpipe.core.resampling import resample_volume
from regpipe.data.options import Options
from regpipe.preprocessing.alignment import align_sessions


def measure_landmark_error(scans, **options):
    return phantom.compute_landmark_error(regpipe.register(**phantom.build_inputs(scans), **options), scans)


@settings(max_examples=8)
@given(degrees=st.tuples(*[st.integers(-35, 35)] * 3), shift=st.tuples(*[st.integers(-8, 8)] * 3))
def test_scans_on_one_grid_are_still_aligned(degrees, shift):
    scans = [phantom.simulate_scan(), phantom.simulate_scan(pose=phantom.build_rigid_affine(degrees, shift), seed=1)]
    result = regpipe.register(**phantom.build_inputs(scans), method="affine")
    assert phantom.compute_landmark_error(result, scans) < 0.2
    assert result.mean.grid.matches(result.scans[0].session.image.grid)


def test_sessions_share_the_mean_scale_of_their_template_affines():
    motion = phantom.build_rigid_affine((5, -8, 10), (3, 4, -2))
    sessions = [
        read_phantom(phantom.simulate_scan(), template_affine=build_affine((0.7, 0.72, 0.6))),
        read_phantom(
            phantom.simulate_scan(pose=motion, seed=1), template_affine=motion @ build_affine((0.8, 0.78, 0.7))
        ),
    ]
    _, alignment = align_sessions(sessions, Options())
    first, second = alignment.affines
    np.testing.assert_allclose(second @ np.linalg.inv(first), motion, atol=0.1)
    np.testing.assert_allclose(np.linalg.svd(first[:3, :3])[1], [0.75, 0.75, 0.65], atol=1e-3)
    assert np.linalg.det(first) == pytest.approx(np.linalg.det(second))
    assert alignment.grid.shape == (176, 224, 176)


def test_grid_is_enlarged_where_it_would_crop_a_brain():
    template_affine = build_affine((0.45, 0.75, 0.75))
    sessions = [read_phantom(phantom.simulate_scan(seed=seed), template_affine=template_affine) for seed in (0, 1)]
    _, alignment = align_sessions(sessions, Options())
    assert alignment.grid.shape == (176, 224, 208)
    brain, affine = sessions[0].brain_mask, alignment.affines[0]
    resampled_ml = resample_volume(brain, alignment.grid, affine).nonzero_ml
    assert resampled_ml * np.linalg.det(affine) == pytest.approx(brain.nonzero_ml, rel=0.01)


def test_register_rejects_a_noise_image():
    scans = [phantom.simulate_scan(seed=seed) for seed in range(3)]
    scans[1].image = nib.Nifti1Image(np.random.default_rng(0).uniform(1, 9, phantom.SHAPE), phantom.OBLIQUE_AFFINE)
    with pytest.raises(regpipe.InputError, match="scan 2: does not match"):
        regpipe.register(**phantom.build_inputs(scans))


def test_scan_that_covers_a_third_of_the_brain_is_aligned():
    scans = [
        phantom.simulate_scan(),
        phantom.simulate_scan(pose=phantom.build_rigid_affine((2, -1, 3), (1, 2, -1)), seed=1),
    ]
    scans[1].image, scans[1].brain, scans[1].tumor = (
        edit_image(image, lambda data: data[..., 20:].fill(0))
        for image in (scans[1].image, scans[1].brain, scans[1].tumor)
    )
    assert measure_landmark_error(scans, method="affine") < 0.3


def test_hot_voxel_does_not_change_the_error():
    scans = phantom.simulate_series(2)
    expected = measure_landmark_error(scans)
    scans[0].image = edit_image(scans[0].image, lambda data: data[30:31, 20, 20].fill(1e6))
    assert measure_landmark_error(scans) == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize("degrees", [(0, 0, 0), (0, 0, 15)])
def test_outline_determines_the_rotation_if_the_texture_is_symmetric(degrees):
    shape, motion = (32, 40, 24), phantom.build_rigid_affine(degrees, (1, 1, 1.5))
    affine, voxels = phantom.build_centered_affine(shape, np.diag([2, 2, 3])), np.indices(shape).T
    images, brains = [], []
    for to_phantom in (affine, np.linalg.inv(motion) @ affine):
        radius = np.linalg.norm(nib.affines.apply_affine(to_phantom, voxels) / (24, 32, 27), axis=-1).T
        images.append(nib.Nifti1Image(2.0 * (radius < 1) + (radius < 0.5), affine))
        brains.append(nib.Nifti1Image(1.0 * (radius < 1), affine))
    first, second = regpipe.register(images, brain_masks=brains, method="affine").scans
    np.testing.assert_allclose((second.affine @ np.linalg.inv(first.affine))[:3, :3], motion[:3, :3], atol=0.06)
