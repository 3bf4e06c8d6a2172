from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from preprocessing.segmentation.tiny_models import simulate_session
from scipy.ndimage import binary_dilation
from scipy.spatial.transform import Rotation

from regpipe.core.affine import build_affine
from regpipe.core.grid import Grid
from regpipe.core.resampling import resample_volume
from regpipe.core.threads import limit_threads
from regpipe.core.volume import Volume
from regpipe.data.session import Session
from regpipe.errors import ImplausibleError, InputError
from regpipe.io.images.reader import read_image, read_volume
from regpipe.preprocessing.segmentation.tissue.images import build_classifier_input
from regpipe.preprocessing.segmentation.tissue.mixture import fit_tissue_mixture

GM, WM, CSF = 1, 2, 3
FROM_SIMULATOR = np.array([0, CSF, GM, WM])
CONTRASTS = ["T1", "FLAIR"]


def compute_dice(labels, expected):
    """Dice of GM, WM and CSF over the voxels that both label."""
    confusion = np.bincount((4 * labels + expected).ravel(), minlength=16).reshape(4, 4)[1:, 1:]
    return 2 * confusion.diagonal() / (confusion.sum(0) + confusion.sum(1))


def segment_session(session, contrast):
    image = build_classifier_input(session)
    return fit_tissue_mixture(image, image.with_data(image.data > 0), contrast, session.name)


@cache
def build_phantom(contrast="T1", spacing=(1.0, 1.2, 1.5), noise=4):
    """A WM core in folded GM and CSF shells, on an oblique grid. Returns the image, the mask and the true labels."""
    affine = build_affine(spacing)
    affine[:3, :3] = Rotation.from_rotvec([0.3, -0.2, 0.4]).as_matrix() @ affine[:3, :3]
    grid = Grid((30, 36, 41), affine)
    z, y, x = np.meshgrid(*(np.linspace(-1, 1, size) for size in grid.shape), indexing="ij")
    radius = np.sqrt(x**2 + y**2 + z**2)
    folded = radius + 0.06 * np.sin(7 * x + 1) * np.cos(5 * y) * np.cos(4 * z)
    expected = np.select([radius > 0.85, folded > 0.8, folded > 0.59], [0, CSF, GM], WM)
    levels = np.array([0, 70, 100, 25] if contrast == "T1" else [0, 100, 80, 20])
    values = levels[expected] + np.random.default_rng(0).normal(0, noise, grid.shape) * (expected > 0)
    return Volume(values.astype(np.float32), grid), Volume(expected > 0, grid), expected


@pytest.mark.parametrize(("contrast", "minimum_dice"), [("T1", [0.99, 0.99, 0.99]), ("FLAIR", [0.78, 0.69, 0.84])])
def test_simulated_session_matches_the_true_labels_outside_the_tumor(contrast, minimum_dice):
    session = simulate_session()
    labels = segment_session(session if contrast == "T1" else replace(session, secondary_images={}), contrast)
    assert labels.data.dtype == np.int32
    actual = resample_volume(labels, session.image.grid).data
    assert np.array_equal(actual > 0, session.brain_mask.data & ~session.tumor_mask.data)
    np.testing.assert_array_less(minimum_dice, compute_dice(actual, FROM_SIMULATOR[session.tissue_labels.data]))


def test_real_t1_matches_synthseg(shared_directory):
    directory = shared_directory / "data" / "followup" / "week-049" / "registered"
    t1 = read_image(directory / "t1.nii.gz")
    synthseg, tumor = (read_volume(directory / f"{stem}.nii.gz", stem) for stem in ("synthseg", "seg"))
    brain, tumor = (resample_volume(volume.with_data(volume.data > 0), t1.grid) for volume in (synthseg, tumor))
    labels = segment_session(Session("week-049", t1, brain, tumor, secondary_images={"t1": t1}), "T1")
    regions = resample_volume(synthseg, labels.grid).data
    is_csf, is_wm = np.isin(regions, [4, 5, 14, 15, 24, 43, 44]), np.isin(regions, [2, 7, 16, 28, 41, 46, 60])
    expected = np.select([is_csf, is_wm, regions > 0], [CSF, WM, GM])
    np.testing.assert_array_less([0.77, 0.76, 0.7], compute_dice(labels.data, expected))


def test_spatial_prior_reduces_the_error_of_the_optimal_thresholds():
    image, mask, expected = build_phantom(noise=11)
    thresholded = np.array([CSF, GM, WM])[np.digitize(image.data, [42, 86])] * mask.data
    labels = fit_tissue_mixture(image, mask, "T1", "phantom").data
    assert np.count_nonzero(labels != expected) < 0.46 * np.count_nonzero(thresholded != expected)


def test_neighbors_across_thick_slices_have_less_weight():
    image, mask, expected = build_phantom(noise=8)
    slice_mask = np.zeros(image.grid.shape, bool)
    slice_mask[15] = expected[15] == WM
    values = image.data - 17 * slice_mask  # slightly nearer to GM (70) than to WM (100)
    gm_fractions = []
    for spacing in [(6, 1, 1), (1, 6, 1)]:
        grid = Grid(image.grid.shape, build_affine(spacing))
        labels = fit_tissue_mixture(Volume(values, grid), Volume(mask.data, grid), "T1", "phantom").data
        gm_fractions.append(np.mean(labels[slice_mask] == GM))
    assert gm_fractions[0] > gm_fractions[1] + 0.1


@pytest.mark.parametrize("contrast", CONTRASTS)
@pytest.mark.parametrize("artifact", ["bias field", "loose mask", "bright outliers", "integers", "no noise"])
def test_artifacts_do_not_change_the_labels(contrast, artifact):
    image, mask, expected = build_phantom(contrast, noise=0 if artifact == "no noise" else 4)
    values = image.data.copy()
    if artifact == "bias field":
        values *= np.exp(np.linspace(-0.25, 0.25, values.shape[2]))
    elif artifact == "loose mask":
        mask = mask.with_data(binary_dilation(mask.data, iterations=2))
    elif artifact == "bright outliers":
        values[np.random.default_rng(1).random(values.shape) < 0.02] = 1e6
    elif artifact == "integers":
        values = (values / 5).round().astype(np.int16)
    labels = fit_tissue_mixture(image.with_data(values), mask, contrast, "phantom").data
    assert np.mean((labels == expected)[expected > 0]) > 0.97
    assert (labels[mask.data & (expected == 0)] == CSF).all()


@settings(max_examples=10)
@given(st.sampled_from(CONTRASTS), st.floats(-6, 6), st.floats(-200, 200))
def test_labels_are_invariant_to_intensity_scale_and_offset(contrast, log_scale, offset):
    image, mask, _ = build_phantom(contrast, noise=11)
    rescaled = image.with_data((image.data + offset) * 10**log_scale)
    expected, actual = (fit_tissue_mixture(volume, mask, contrast, "phantom").data for volume in (image, rescaled))
    assert np.mean((actual == expected)[mask.data]) > 0.999


@settings(max_examples=10)
@given(st.sampled_from(CONTRASTS), st.permutations(range(3)), st.tuples(*[st.sampled_from([-1, 1])] * 3))
def test_labels_are_invariant_to_axis_order_and_direction(contrast, order, signs):
    image, mask, _ = build_phantom(contrast, spacing=(4.0, 1.0, 1.5), noise=11)
    grid = image.grid.reorient(image.grid.affine[:3, order] * signs)
    expected = fit_tissue_mixture(image, mask, contrast, "phantom")
    actual = fit_tissue_mixture(resample_volume(image, grid), resample_volume(mask, grid), contrast, "phantom")
    assert np.mean((resample_volume(actual, image.grid).data == expected.data)[mask.data]) > 0.999


def test_labels_are_identical_on_any_thread_count_and_inputs_are_unchanged():
    image, mask, _ = build_phantom("FLAIR", noise=11)
    original, labels = image.data.copy(), []
    for thread_count in (1, 2):
        with limit_threads(thread_count):
            labels.append(fit_tissue_mixture(image, mask, "FLAIR", "phantom").data)
    assert np.array_equal(*labels)
    assert np.array_equal(image.data, original)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("contrast", CONTRASTS)
def test_degenerate_input_is_rejected(contrast):
    image, mask, expected = build_phantom(contrast)
    two_levels = np.where(expected == CSF, 20, 100)
    for values, voxels, error, message in [
        (image.data, np.zeros_like(mask.data), ImplausibleError, "the mask has 0 voxels"),
        (np.full_like(image.data, 7), mask.data, ImplausibleError, "the constant intensity 7"),
        (two_levels, mask.data, ImplausibleError, "one intensity for both GM and WM"),
        (np.where(expected == CSF, np.nan, image.data), mask.data, InputError, "NaN or infinite"),
        (image.data, expected, InputError, "a boolean mask"),
    ]:
        with pytest.raises(error, match=f"sub-01: .*{message}"):
            fit_tissue_mixture(image.with_data(values), mask.with_data(voxels), contrast, "sub-01")


def test_unknown_contrast_and_mismatched_grid_are_rejected():
    image, mask, _ = build_phantom()
    with pytest.raises(InputError, match="'T1' or 'FLAIR', not 'T2'"):
        fit_tissue_mixture(image, mask, "T2", "sub-01")
    with pytest.raises(InputError, match="on the grid of the image"):
        fit_tissue_mixture(image, Volume(mask.data, mask.grid.transform(build_affine(shift=5))), "T1", "sub-01")
