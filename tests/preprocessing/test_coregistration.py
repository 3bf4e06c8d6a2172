from dataclasses import replace

import numpy as np
import phantom
import pytest
from preprocessing.head_phantom import OFFSET, build_bias_field, build_head, resample_to_coronal

from regpipe.core.affine import apply_affine
from regpipe.core.volume import Volume
from regpipe.data.session import Session
from regpipe.errors import ImplausibleError
from regpipe.io.images.reader import read_image
from regpipe.io.session import read_session
from regpipe.preprocessing.coregistration.contrasts import coregister_contrasts


def move_image(image, center):
    """The same voxels, rotated by 20 degrees about `center` and translated by 42 mm."""
    affine = phantom.build_rigid_affine((14, -9, 11), center + np.array((25, -15, 30))) @ phantom.build_rigid_affine(
        shift=-center
    )
    return Volume(image.data, image.grid.transform(affine))


def coregister_image(primary, secondary):
    actual = coregister_contrasts(Session("sub-01", primary, secondary_images={"t2": secondary})).secondary_images["t2"]
    assert actual.data is secondary.data
    return actual


def compute_distance_mm(first, second):
    """The mean distance between the positions of the same bright voxels on two grids."""
    voxels = np.array(np.nonzero(first.data > first.data.mean()))[:, ::50]
    return np.linalg.norm(apply_affine(first.grid.affine - second.grid.affine, voxels), axis=0).mean()


def build_t2():
    """CSF is bright, and the order of GM and WM is reversed."""
    flair, brain = build_head().image, build_head().brain_mask.data
    values = np.where(brain, 200 - 1.3 * flair.data, 0.6 * flair.data) * build_bias_field(flair.grid)
    return flair.with_data((values + np.random.default_rng(1).uniform(0, 8, brain.shape)).astype("f4"))


CASES = {
    "raw": lambda head, t2: (head.image, t2),
    "thick coronal slices": lambda head, t2: (head.image, resample_to_coronal(t2)),
    "skull-stripped primary": lambda head, t2: (head.skull_stripped, t2),
    "skull-stripped secondary": lambda head, t2: (head.image, t2.with_data(t2.data * head.brain_mask.data)),
    "upper half": lambda head, t2: (head.image, t2.crop(np.s_[22:52, 0:116, 0:104])),
}


@pytest.mark.parametrize("case", CASES)
def test_known_motion_is_recovered_and_an_aligned_image_keeps_its_grid(case):
    primary, secondary = CASES[case](build_head(), build_t2())
    assert compute_distance_mm(coregister_image(primary, move_image(secondary, OFFSET)), secondary) < 0.5
    assert coregister_image(primary, secondary).grid is secondary.grid


def test_noise_and_nearly_empty_images_are_rejected():
    image = build_head().image
    noise = image.with_data(np.random.default_rng(0).random(image.data.shape, "f4"))
    nearly_empty = image.with_data(build_head().build_ball((0, 0, 0), 3).data.astype("f4"))
    with pytest.raises(ImplausibleError, match="sub-01: t2 to flair registration failed: mutual information peak"):
        coregister_image(image, noise)
    with pytest.raises(ImplausibleError, match="sub-01: t2 has 0 ml of tissue"):
        coregister_image(image, nearly_empty)
    with pytest.raises(ImplausibleError, match="sub-01: flair has 0 ml of tissue"):
        coregister_image(nearly_empty, image)


@pytest.mark.parametrize("case", ["01476", "01481"])
def test_real_coregistered_images_keep_their_grids_and_moved_ones_are_recovered(shared_directory, case):
    """The cases were interpolated from thick slices, and their own alignment is accurate to 1 to 3 mm."""
    directory = shared_directory / "data" / "glioma" / case
    session = read_session({contrast: directory / f"{contrast}.nii.gz" for contrast in ("flair", "t1", "t1ce", "t2")})
    images, center = session.secondary_images, session.image.grid.get_corners().mean(axis=1)
    moved = {f"moved {contrast}": move_image(image, center) for contrast, image in images.items()}
    actual = coregister_contrasts(replace(session, secondary_images=images | moved)).secondary_images
    for contrast, image in images.items():
        assert actual[contrast].grid is image.grid
        assert compute_distance_mm(actual[f"moved {contrast}"], image) < 3


def test_real_raw_t1_is_recovered_and_that_of_another_subject_is_rejected(shared_directory):
    directory = shared_directory / "data" / "longitudinal"
    flair, t1 = (read_image(directory / "patient01" / f"study1_{suffix}.nii.gz") for suffix in ("FLAIR", "T1W"))
    assert compute_distance_mm(coregister_image(flair, move_image(t1, flair.grid.get_corners().mean(axis=1))), t1) < 0.7
    with pytest.raises(ImplausibleError):
        coregister_image(read_image(directory / "patient12" / "study1_FLAIR.nii.gz"), t1)
