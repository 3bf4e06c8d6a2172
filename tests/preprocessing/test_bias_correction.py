import numpy as np
import pytest
import SimpleITK as sitk  # noqa: N813
from preprocessing.head_phantom import build_bias_field, build_head, standardize_image

from regpipe.preprocessing.bias_correction.correction import correct_bias
from regpipe.preprocessing.bias_correction.n4 import estimate_log_bias_field


def build_biased_image():
    image = build_head().image
    return image.with_data(image.data * build_bias_field(image.grid))


def measure_residual_bias(corrected, mask):
    return np.log(corrected.data[mask] / build_head().image.data[mask]).std()


def test_known_field_is_removed_and_intensities_keep_their_units():
    image, brain = build_biased_image(), build_head().brain_mask
    corrected = correct_bias(image, brain)
    assert corrected.grid is image.grid
    assert corrected.data.dtype == np.float32
    assert measure_residual_bias(corrected, brain.data) < 0.25 * measure_residual_bias(image, brain.data)
    assert np.log(corrected.data / image.data)[brain.data].mean() == pytest.approx(0, abs=0.02)


def test_voxels_outside_the_mask_do_not_affect_the_field():
    image, tumor = build_biased_image(), build_head().build_ball((30, 0, 20), 30).data
    normal_mask = image.with_data(build_head().brain_mask.data & ~tumor)
    brightness = np.where(tumor, np.float32(2), np.float32(1))
    with_tumor = correct_bias(image.with_data(image.data * brightness), normal_mask)
    np.testing.assert_allclose(with_tumor.data, correct_bias(image, normal_mask).data * brightness, rtol=1e-5)


def test_unmasked_lesion_is_not_darkened():
    image, brain, lesion = build_biased_image(), build_head().brain_mask, build_head().build_ball((30, 0, 20), 32).data
    image = image.with_data(image.data * np.where(lesion, np.float32(1.5), 1))
    normal = brain.with_data(brain.data & ~lesion)

    def measure_contrast(corrected):
        return corrected.data[lesion].mean() / corrected.data[normal.data].mean()

    expected = measure_contrast(correct_bias(image, normal))
    assert measure_contrast(correct_bias(image, brain)) < 0.95 * expected
    assert measure_contrast(correct_bias(image, brain, exclude_lesions=True)) == pytest.approx(expected, rel=0.01)


def test_few_negative_voxels_do_not_degrade_the_field():
    image, brain = build_biased_image(), build_head().brain_mask
    is_negative = np.random.default_rng(0).random(image.grid.shape) < 0.02
    corrected = correct_bias(image.with_data(np.where(is_negative, np.float32(-300), image.data)), brain)
    assert measure_residual_bias(corrected, brain.data & ~is_negative) < 0.25 * measure_residual_bias(image, brain.data)


def test_z_scored_image_is_corrected():
    brain = build_head().brain_mask
    image = standardize_image(build_biased_image(), brain.data)
    expected, before, after = (
        volume.data[brain.data] for volume in (build_head().image, image, correct_bias(image, brain))
    )
    assert np.corrcoef(expected, before)[0, 1] < 0.75
    assert np.corrcoef(expected, after)[0, 1] > 0.9


@pytest.mark.parametrize("radius_mm", [0, 5])
def test_image_is_unchanged_if_the_mask_is_too_small(radius_mm):
    image = build_biased_image()
    assert correct_bias(image, build_head().build_ball((0, 0, 20), radius_mm)) is image


def test_n4_agrees_with_simpleitk():
    image, mask = (
        np.ascontiguousarray(volume.data[::3, ::4, ::5]) for volume in (build_biased_image(), build_head().brain_mask)
    )
    n4 = sitk.N4BiasFieldCorrectionImageFilter()
    n4.SetMaximumNumberOfIterations([8, 5, 3])
    n4.SetConvergenceThreshold(0)
    n4.Execute(sitk.GetImageFromArray(image), sitk.GetImageFromArray(mask.astype("u1")))
    expected = sitk.GetArrayFromImage(n4.GetLogBiasFieldAsImage(sitk.GetImageFromArray(image)))
    assert np.ptp(expected[mask]) > 0.1
    np.testing.assert_allclose(estimate_log_bias_field(image, mask, [8, 5, 3]), expected, atol=1e-3)
