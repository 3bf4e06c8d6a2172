import numpy as np
import pytest
from preprocessing.head_phantom import (
    build_bias_field,
    build_head,
    compute_dice,
    resample_to_coronal,
    standardize_image,
)

from regpipe.core.affine import apply_affine, build_affine
from regpipe.core.grid import build_header_grid
from regpipe.core.resampling import resample_volume
from regpipe.core.threads import limit_threads
from regpipe.core.volume import Volume
from regpipe.data.session import Session
from regpipe.io import icbm
from regpipe.preprocessing.normalization import normalize_session


def build_raw_session():
    image, tumor = build_head().image, build_head().build_ball((35, 10, 20), 25)
    values = image.data * build_bias_field(image.grid) * 2 ** tumor.data.astype("f4")
    return Session("session 7", image.with_data(values), tumor_mask=tumor)


def test_raw_session_gets_a_brain_mask_a_corrected_image_and_a_template_affine():
    session = build_raw_session()
    result = normalize_session(session)
    assert result.image is session.image
    assert result.brain_mask.grid is result.corrected_image.grid is session.image.grid
    assert compute_dice(result.brain_mask.data, build_head().brain_mask.data) > 0.97
    assert build_head().compute_error_mm(result.template_affine) < 1
    gain = result.corrected_image.data / build_head().image.data
    assert np.median(gain[session.tumor_mask.data]) / np.median(gain[build_head().brain_mask.data]) == pytest.approx(
        2, rel=0.1
    )


def test_result_does_not_depend_on_the_thread_count():
    with limit_threads(1):
        first = normalize_session(build_raw_session())
    with limit_threads(3):
        second = normalize_session(build_raw_session())
    np.testing.assert_array_equal(first.brain_mask.data, second.brain_mask.data)
    np.testing.assert_array_equal(first.corrected_image.data, second.corrected_image.data)
    np.testing.assert_array_equal(first.template_affine, second.template_affine)


@pytest.mark.parametrize("variant", ["raw", "z-scored", "4 mm"])
def test_supplied_mask_is_kept_and_the_template_is_registered_to_it(variant):
    image, brain = build_head().image, build_head().brain_mask
    if variant == "z-scored":
        image = standardize_image(image, brain.data)
    if variant == "4 mm":
        image, brain = (resample_volume(volume, image.grid.with_spacing(4)) for volume in (image, brain))
    before = brain.data.copy()
    result = normalize_session(Session("session 7", image, brain))
    assert result.brain_mask is brain
    np.testing.assert_array_equal(brain.data, before)
    assert build_head().compute_error_mm(result.template_affine) < 1


@pytest.mark.parametrize("radii", [(26, 34, 30), (26, 34, 2), (2, 2, 2)], ids=["ellipsoid", "disc", "point"])
@pytest.mark.parametrize("is_all_tumor", [False, True])
def test_template_is_only_centered_on_a_mask_that_is_not_a_brain(radii, is_all_tumor):
    grid = build_header_grid((32, 40, 24), build_affine((2, 2, 3), (169, -39, -36)))
    radius = np.linalg.norm((grid.get_points().T - (200, 0, 0)) / radii, axis=-1).T
    mask = Volume(radius < 1, grid)
    image = Volume((100 * mask.data + 50 * (radius < 0.5)).astype(np.float32), grid)
    result = normalize_session(Session("phantom", image, mask, mask if is_all_tumor else None))
    centroid = apply_affine(
        icbm.load_brain_mask().grid.affine, np.mean(np.nonzero(icbm.load_brain_mask().data), axis=1)
    )
    np.testing.assert_allclose(result.template_affine[:3, :3], 0.92 * np.eye(3))
    np.testing.assert_allclose(apply_affine(result.template_affine, centroid), (200, 0, 0), atol=1)
    np.testing.assert_allclose(result.corrected_image.data, image.data, rtol=0.1)
    assert (result.issues[0].check, result.issues[0].severity) == ("template", "warning")
    assert not result.has_template_fit
    is_uncorrected = result.corrected_image is image
    assert is_uncorrected or not is_all_tumor
    assert [issue.check for issue in result.issues[1:]] == ["bias_correction"] * is_uncorrected


def test_secondary_image_is_bias_corrected_on_its_own_grid():
    head = build_head()
    expected = resample_to_coronal(head.image)
    biased = expected.with_data(expected.data * build_bias_field(expected.grid))
    session = Session("session 7", head.image, head.brain_mask, secondary_images={"t1": biased})
    corrected = normalize_session(session).secondary_images["t1"]
    mask = resample_volume(head.brain_mask, expected.grid).data
    before, after = (np.log(image.data[mask] / expected.data[mask]).std() for image in (biased, corrected))
    assert corrected.grid is expected.grid
    assert after < before / 3
