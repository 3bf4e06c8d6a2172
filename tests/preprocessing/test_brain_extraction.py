from dataclasses import replace

import numpy as np
import pytest
from preprocessing.head_phantom import (
    build_bias_field,
    build_head,
    build_rotation_matrix,
    compute_dice,
    standardize_image,
)

from regpipe.core.resampling import resample_volume
from regpipe.core.volume import Volume
from regpipe.errors import InputError
from regpipe.io.images.reader import read_image
from regpipe.preprocessing.brain_extraction.mask import extract_brain
from regpipe.preprocessing.template_registration.search import resample_template_brain


def build_warped_head():
    return build_head(warp_mm=4)


def extract_mask(image, tumor=None):
    return extract_brain(image, tumor, "session 7")[0].data


def transform_header(image, matrix):
    """The same voxels, with the 3x3 `matrix` and a large translation applied to the header."""
    return Volume(image.data, image.grid.transform(np.vstack([np.c_[matrix, [-400, 90, 250]], [0, 0, 0, 1]])))


def crop_slab(volume, start, stop):
    return volume.crop((slice(start, stop), *(slice(0, size) for size in volume.grid.shape[1:])))


def test_mask_follows_a_nonlinearly_warped_brain():
    brain, fit = extract_brain(build_warped_head().image, None, "session 7")
    expected = build_warped_head().brain_mask.data
    assert compute_dice(brain.data, expected) > 0.97
    assert (brain.data ^ expected).sum() < 0.6 * (resample_template_brain(brain.grid, fit.affine).data ^ expected).sum()


@pytest.mark.parametrize(
    "degrade",
    [
        lambda image: image.data * build_bias_field(image.grid),
        lambda image: (image.data - image.data.mean()) / image.data.std(),
        lambda image: np.where(build_warped_head().build_ball((50, 0, 25), 35).data, 220, image.data),
    ],
    ids=["bias field", "z-scored", "bright tumor at the surface"],
)
def test_mask_is_robust_to_intensity_artifacts(degrade):
    assert (
        compute_dice(
            extract_mask(build_warped_head().image.with_data(degrade(build_warped_head().image))),
            build_warped_head().brain_mask.data,
        )
        > 0.97
    )


@pytest.mark.parametrize(
    ("start", "stop"), [(20, 42), (22, 34), (4, 24), (30, 48)], ids=["half", "middle", "base", "top"]
)
def test_thick_slices_may_cover_only_part_of_the_brain(start, stop):
    head = build_warped_head()
    image, expected = (crop_slab(volume, start, stop).subsample((2, 1, 1)) for volume in (head.image, head.brain_mask))
    assert compute_dice(extract_mask(image), expected.data) > 0.96


@pytest.mark.parametrize("is_cavity", [True, False], ids=["open cavity", "skull replaced by tissue"])
def test_mask_keeps_its_surface_at_a_craniotomy(is_cavity):
    head = build_warped_head()
    image, brain = head.image, head.brain_mask.data
    site = replace(head, brain_mask=image.with_data(np.ones_like(brain))).build_ball((55, 0, 30), 32).data
    mask = extract_mask(image.with_data(np.where(site & (brain == is_cavity), 15 if is_cavity else 100, image.data)))
    assert compute_dice(mask & site, brain & site) > 0.93


def test_dark_tumor_mask_is_part_of_the_brain():
    image, tumor = build_warped_head().image, build_warped_head().build_ball((60, 0, 25), 25)
    mask = extract_mask(image.with_data(image.data * ~tumor.data), tumor)
    assert mask[tumor.data].all()
    assert compute_dice(mask, build_warped_head().brain_mask.data) > 0.97


def test_skull_stripped_image_keeps_its_outline_and_zero_valued_ventricles():
    image, expected = build_warped_head().skull_stripped, build_warped_head().brain_mask.data
    ventricles = build_warped_head().build_ball((0, 0, 20), 15).data
    for variant in (image.with_data(image.data * ~ventricles), standardize_image(image, expected)):
        mask = extract_mask(variant)
        assert mask[expected].all()
        assert compute_dice(mask, expected) > 0.995


@pytest.mark.parametrize(
    ("degrade", "cause"),
    [
        (lambda image: image.with_data(np.zeros_like(image.data)), "only 0 ml"),
        (lambda image: image.with_data(np.random.default_rng(0).random(image.grid.shape, np.float32)), "not resemble"),
        (lambda image: crop_slab(image, 25, 30), "covers only"),
        (lambda image: transform_header(image, build_rotation_matrix((180, 0, 0))), "orientation may be wrong"),
        (lambda image: transform_header(image, 1.6 * np.eye(3)), ""),
    ],
    ids=["empty", "noise", "thin slab", "upside down", "wrong voxel size"],
)
def test_implausible_image_is_rejected_in_one_line(degrade, cause):
    with pytest.raises(InputError, match=rf"^session 7: .*{cause}.* supply a brain mask$"):
        extract_mask(degrade(build_head().image))


@pytest.mark.parametrize("case", ["01477", "01485"])
def test_real_skull_stripped_gliomas_keep_their_outline(shared_directory, case):
    image = read_image(shared_directory / "data" / "glioma" / case / "flair.nii.gz")
    assert compute_dice(extract_mask(image), image.data > 0) > 0.995


@pytest.mark.parametrize(
    ("subject", "second_stem"),
    [("patient01", "study2_FLAIR"), ("patient01", "study2_T1W"), ("patient12", "study2_FLAIR")],
)
def test_two_raw_images_of_one_subject_give_the_same_mask(shared_directory, subject, second_stem):
    images = (
        read_image(shared_directory / "data" / "longitudinal" / subject / f"{name}.nii.gz")
        for name in ("study1_FLAIR", second_stem)
    )
    (first, first_fit), (second, second_fit) = (extract_brain(image, None, subject) for image in images)
    resampled = resample_volume(second, first.grid, second_fit.affine @ np.linalg.inv(first_fit.affine))
    assert 1200 < first.nonzero_ml < 1600
    assert second.nonzero_ml == pytest.approx(first.nonzero_ml, rel=0.03)
    assert compute_dice(first.data, resampled.data) > 0.95


def test_real_head_may_be_rotated_scaled_and_biased(shared_directory):
    image = read_image(shared_directory / "data" / "longitudinal" / "patient12" / "study1_FLAIR.nii.gz")
    gain = np.geomspace(0.4, 2.5, image.grid.shape[1], dtype=np.float32)[:, None]
    degraded = transform_header(image.with_data(image.data * gain), 0.87 * build_rotation_matrix((17, -17, 17)))
    assert compute_dice(extract_mask(degraded), extract_mask(image)) > 0.98
