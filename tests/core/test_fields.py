import numpy as np
import pytest
import SimpleITK
from hypothesis import given
from hypothesis import strategies as st
from phantom import build_centered_affine, build_rigid_affine
from scipy import linalg, ndimage

from regpipe.core.affine import build_affine
from regpipe.core.displacement import DisplacementField
from regpipe.core.filters import smooth_volume
from regpipe.core.grid import RAS_AFFINE, Grid
from regpipe.core.kernels.backend import get_numpy_backend
from regpipe.core.resampling import resample_volume, warp_volume
from regpipe.core.velocity import VelocityFields
from regpipe.core.volume import Volume
from regpipe.io.images.itk import write_field
from regpipe.io.images.nifti import write_image


def build_random_grid(rng):
    shape = tuple(rng.integers(8, 20, 3).tolist())
    spacing = np.diag(rng.uniform(1, 3, 3) * rng.choice([-1, 1], 3))
    return Grid(
        shape,
        build_centered_affine(shape, build_rigid_affine(rng.uniform(-90, 90, 3))[:3, :3] @ spacing, (200, -90, 40)),
    )


@given(seed=st.integers(0, 10**6), is_aligned=st.booleans(), is_labels=st.booleans())
def test_warping_agrees_with_simpleitk(tmp_path_factory, seed, is_aligned, is_labels):
    rng, directory = np.random.default_rng(seed), tmp_path_factory.mktemp("warp")
    source, target = build_random_grid(rng), build_random_grid(rng)
    control_grid = (
        (target if is_aligned else build_random_grid(rng)).with_spacing(5).enclose_points(target.get_corners(), 5)
    )
    field = DisplacementField(rng.normal(0, 1.5, (3, *control_grid.shape)).astype("f4"), control_grid)
    volume = Volume(rng.uniform(1, 9, source.shape).astype("i4" if is_labels else "f4"), source)
    warped = warp_volume(volume, field, target)

    write_image(directory / "source.nii.gz", volume)
    write_image(directory / "target.nii.gz", warped)
    write_field(directory / "field.nii.gz", field.vectors, control_grid)
    vectors = SimpleITK.ReadImage(directory / "field.nii.gz", SimpleITK.sitkVectorFloat64)
    expected = SimpleITK.Resample(
        SimpleITK.ReadImage(directory / "source.nii.gz"),
        SimpleITK.ReadImage(directory / "target.nii.gz"),
        SimpleITK.DisplacementFieldTransform(vectors),
        SimpleITK.sitkNearestNeighbor if is_labels else SimpleITK.sitkLinear,
    )
    assert warped.data.any()
    assert np.mean(abs(warped.data - SimpleITK.GetArrayFromImage(expected)) > 0.01) < 0.003  # ties at edges


@given(seed=st.integers(0, 10**6))
def test_jacobian_determinant_of_a_scaling_is_independent_of_the_grid(seed):
    field = DisplacementField.from_function(lambda points: 1.1 * points, build_random_grid(np.random.default_rng(seed)))
    np.testing.assert_allclose(field.compute_jacobian().data, 1.331, atol=1e-3)


def test_linear_velocity_integrates_to_its_matrix_exponential():
    generator = np.array([[0.1, -0.2, 0.05], [0.15, -0.1, 0], [0, 0.1, 0.2]])
    identity = np.indices((25, 31, 27), "f4")
    offsets = identity - np.reshape([12, 15, 13], (3, 1, 1, 1))
    values = np.tensordot(generator, offsets, 1).astype("f4")[None]
    displacement = (
        VelocityFields(values, Grid(offsets.shape[1:], np.eye(4)), get_numpy_backend()).integrate()[0] - identity
    )
    interior = (slice(None), *[slice(7, -7)] * 3)
    np.testing.assert_allclose(
        displacement[interior], np.tensordot(linalg.expm(generator) - np.eye(3), offsets, 1)[interior], atol=0.02
    )


def test_smoothing_sigma_is_in_millimeters():
    grid = Grid((70, 30, 90), build_rigid_affine((10, 20, 30)) @ build_affine((1, 3, 0.7)))
    data = np.random.default_rng(0).normal(size=grid.shape).astype("f4")
    expected, interior = ndimage.gaussian_filter(data, 2.5 / grid.spacing), np.s_[15:-15, 6:-6, 20:-20]
    np.testing.assert_allclose(smooth_volume(Volume(data, grid), 2.5).data[interior], expected[interior], atol=5e-4)


def test_a_mask_keeps_its_volume_on_another_grid():
    rng = np.random.default_rng(3)
    source, target = build_random_grid(rng).with_spacing(0.6), build_random_grid(rng).with_spacing(0.9)
    ball = Volume(np.linalg.norm(source.get_points().T - (200, -90, 40), axis=-1).T < 5, source)
    assert resample_volume(ball, target).nonzero_ml == pytest.approx(4 / 3 * np.pi * 0.125, rel=0.04)


@given(seed=st.integers(0, 10**6))
def test_a_reoriented_grid_has_the_same_voxels(seed):
    grid = build_random_grid(np.random.default_rng(seed))
    reoriented = grid.reorient(RAS_AFFINE)
    np.testing.assert_allclose(
        np.sort(reoriented.get_points().reshape(3, -1)), np.sort(grid.get_points().reshape(3, -1))
    )
    assert ((RAS_AFFINE.T @ reoriented.affine).diagonal()[:3] / reoriented.spacing > 0.3).all()
    assert reoriented.reorient(grid.affine).matches(grid)


@given(seed=st.integers(0, 10**6), sign=st.sampled_from([1, -1]))
def test_warped_mask_equals_the_thresholded_warped_image(seed, sign):
    """Masks skip the cells that cannot map into them. The control grid may be flipped, and smaller than the target."""
    rng = np.random.default_rng(seed)
    source, target = build_random_grid(rng), build_random_grid(rng).with_spacing(1)
    control_grid = (
        target.with_spacing(3).enclose_points(target.get_corners(), rng.uniform(-2, 4)).reorient(sign * target.affine)
    )
    field = DisplacementField(rng.normal(0, 1.5, (3, *control_grid.shape)).astype("f4"), control_grid)
    mask = np.zeros(source.shape, bool)
    mask[tuple(slice(start, start + 4) for start in rng.integers(np.array(source.shape) - 3))] = True
    fractions = warp_volume(Volume(mask.astype("f4"), source), field, target).data
    is_unambiguous = abs(fractions - 0.5) > 1e-3
    np.testing.assert_array_equal(
        warp_volume(Volume(mask, source), field, target).data[is_unambiguous], fractions[is_unambiguous] > 0.5
    )
