"""Faults that users have reported against other tools, each on a small phantom with a known answer.

Those that concern one function are in its unit tests: inconsistent qform and sform, extra axes and NaN (NIfTI),
negative values (bias correction), oblique Jacobians (displacement fields), and channel counts (networks).
"""

import json
import subprocess
import sys

import nibabel as nib
import numpy as np
import phantom
import pytest
import SimpleITK
from scipy.ndimage import center_of_mass

import regpipe
from regpipe.comparison.metrics.group import compute_group_metrics
from regpipe.core.grid import build_header_grid
from regpipe.data.cohort import Date, SessionRecord, Subject
from regpipe.data.grouping.groups import build_groups
from regpipe.data.grouping.rules import GroupingRules
from regpipe.errors import ImplausibleError
from regpipe.io.images.itk import write_field
from regpipe.io.session import read_session
from regpipe.preprocessing.bias_correction.correction import correct_bias

SHAPE = (32, 40, 24)
AFFINE = nib.affines.from_matvec(np.diag([2.0, 2, 3]), (-31, -39, -35))
MARKER = np.array([12.0, -14, 6])
RAS_TO_LPS = np.array([-1, -1, 1])


def get_voxel_centers(shift=(0, 0, 0), affine=AFFINE, shape=SHAPE):
    return nib.affines.apply_affine(affine, np.moveaxis(np.indices(shape), 0, -1)) - shift


def draw_ball(points, radius, center=(0, 0, 0)):
    """With a partial volume edge of one voxel."""
    return np.clip((radius - np.linalg.norm(points - center, axis=-1)) / 2 + 0.5, 0, 1)


def draw_brain_mask(points):
    return np.linalg.norm(points / (24, 32, 27), axis=-1) < 1


def draw_head(points):
    """Two nested ellipsoids, with texture and a marker off the midline."""
    waves = np.random.default_rng(3).normal(0, 0.3, (16, 4))
    texture = 5 * np.cos(points @ waves[:, :3].T + 20 * waves[:, 3]).sum(-1)
    core, marker = draw_ball(points / (24, 32, 27) * 27, 13), draw_ball(points, 4, MARKER)
    return draw_brain_mask(points) * (100 + 50 * core + texture + 60 * marker)


def build_nifti(data, affine=AFFINE):
    return nib.Nifti1Image(np.asarray(data, "f4"), affine)


def register_phantoms(point_sets, scans=None, affine=AFFINE, tumors=None, **options):
    scans = [build_nifti(data, affine) for data in scans or map(draw_head, point_sets)]
    tumors = tumors and [build_nifti(data, affine) for data in tumors]
    brains = [build_nifti(draw_brain_mask(points), affine) for points in point_sets]
    return regpipe.register(scans, brain_masks=brains, tumor_masks=tumors, **options)


def save_result(result, directory):
    metadata = json.loads(result.save(directory, report=False).read_text())
    entries = [{key: directory / name for key, name in scan.items()} for scan in metadata["scans"]]
    return directory / metadata["mean"], entries


def read_itk_transform(path):
    return SimpleITK.DisplacementFieldTransform(SimpleITK.ReadImage(path, SimpleITK.sitkVectorFloat64))


def assert_itk_reproduces_warped_images(mean, entries):
    for entry in entries:
        scan, reference, warped = (SimpleITK.ReadImage(path) for path in (entry["image"], mean, entry["warped"]))
        expected = SimpleITK.Resample(scan, reference, read_itk_transform(entry["to_mean"]))
        assert np.percentile(abs(SimpleITK.GetArrayFromImage(expected) - SimpleITK.GetArrayFromImage(warped)), 99.9) < 2


def compute_volume_ratio(result, region):
    """The last scan's volume over the first's, for a region of the first."""
    first, *_, last = result.scans
    inside = first.warp_to_mean(first.session.image.with_data(np.ascontiguousarray(region.T, "f4"))).data
    return (last.jacobian.data * inside).sum() / (first.jacobian.data * inside).sum()


@pytest.mark.parametrize("fault", ["shear", "qform", "NIfTI-2", "fourth axis", "missing values"])
def test_a_nonstandard_file_gives_fields_that_work_on_the_results_image(tmp_path, fault):
    data, affine = draw_head(get_voxel_centers()).astype("f4"), AFFINE.copy()
    if fault == "missing values":
        data[16, 20, 12], data[0, 0, 0] = np.nan, np.inf
    if fault == "shear":
        affine[0, 1] = 0.002
    image_class = nib.Nifti2Image if fault == "NIfTI-2" else nib.Nifti1Image
    faulty_image = image_class(data[..., None] if fault == "fourth axis" else data, affine)
    if fault == "qform":
        affine = phantom.build_rigid_affine(shift=(10, 0, 0)) @ AFFINE
        faulty_image.set_qform(affine, 1, update_affine=False)
    nib.save(faulty_image, tmp_path / "faulty_image.nii.gz")
    scans = [tmp_path / "faulty_image.nii.gz", build_nifti(draw_head(get_voxel_centers()))]
    masks = [build_nifti(draw_brain_mask(get_voxel_centers()), mask_affine) for mask_affine in (affine, AFFINE)]
    result = regpipe.register(scans, brain_masks=masks, method="affine", screening=False)
    first, second = result.scans
    np.testing.assert_allclose(first.to_mean(second.from_mean(MARKER)) - MARKER, (affine - AFFINE)[:3, 3], atol=0.1)
    assert_itk_reproduces_warped_images(*save_result(result, tmp_path / "out"))


@pytest.mark.parametrize("fault", ["no sform", "rounded origin"])
def test_a_mask_with_a_rewritten_header_takes_the_scans_geometry_and_works_in_n4(fault):
    points = get_voxel_centers()
    mask_affine = phantom.build_rigid_affine(shift=(1e-5, 0, 0)) @ AFFINE if fault == "rounded origin" else AFFINE
    mask = build_nifti(draw_brain_mask(points), mask_affine)
    if fault == "no sform":
        mask.set_qform(AFFINE, 1)
        mask.set_sform(None, 0)
    biased_image = build_nifti(100 * draw_brain_mask(points) * np.exp(points[..., 1] / 100))
    session = read_session({"flair": biased_image, "brain_mask": mask})
    assert session.brain_mask.grid is session.image.grid
    np.testing.assert_array_equal(session.brain_mask.data.T, draw_brain_mask(points))
    corrected, inside = correct_bias(session.image, session.brain_mask), session.brain_mask.data
    assert corrected.data[inside].std() < session.image.data[inside].std() / 3


@pytest.mark.parametrize("mask", ["empty", "ten voxels", "elsewhere"])
def test_an_implausible_brain_mask_names_its_scan(mask):
    data = np.zeros(SHAPE)
    data[11:21, 20, 12] = mask == "ten voxels"
    brain_mask = build_nifti(data)
    if mask == "elsewhere":
        brain_mask = build_nifti(
            draw_brain_mask(get_voxel_centers()), phantom.build_rigid_affine(shift=(0, 0, 60)) @ AFFINE
        )
    with pytest.raises(ImplausibleError, match=r"^brain mask of month 6: "):
        read_session({"flair": build_nifti(draw_head(get_voxel_centers())), "brain_mask": brain_mask}, name="month 6")


def test_a_ras_displacement_is_written_with_itks_lps_sign(tmp_path):
    grid = build_header_grid(SHAPE, AFFINE)
    write_field(tmp_path / "a.nii.gz", np.multiply.outer([4, 0, 0], np.ones(grid.shape)), grid)
    header = nib.load(tmp_path / "a.nii.gz").header
    assert (header.get_data_shape(), header["intent_code"]) == ((*SHAPE, 1, 3), 1007)
    lps_point = read_itk_transform(tmp_path / "a.nii.gz").TransformPoint((0, 0, 0))
    np.testing.assert_allclose(RAS_TO_LPS * lps_point, (4, 0, 0))


@pytest.mark.parametrize("method", ["affine", "solver", "groupnet"])
def test_each_component_of_a_translation_keeps_its_sign(tmp_path, method):
    result = register_phantoms([get_voxel_centers(), get_voxel_centers((6, -4, 3))], method=method)
    _, (first, second) = save_result(result, tmp_path)
    in_mean = read_itk_transform(first["from_mean"]).TransformPoint(RAS_TO_LPS * MARKER)
    in_second = RAS_TO_LPS * read_itk_transform(second["to_mean"]).TransformPoint(in_mean)
    np.testing.assert_allclose(in_second - MARKER, (6, -4, 3), atol=0.3)


def test_a_ventricle_that_grows_from_8_to_10_mm_has_twice_the_volume():
    shape = (56, 72, 62)
    affine = phantom.build_centered_affine(shape, np.eye(3))
    points = get_voxel_centers(affine=affine, shape=shape)
    radius = np.linalg.norm(points, axis=-1, keepdims=True)
    undeformed = points * np.interp(radius, [0, 10, 22, 99], [0, 8, 22, 99]) / radius
    scans = [draw_head(source) * (1 - 0.8 * draw_ball(source, 8)) for source in (points, undeformed)]
    result = register_phantoms([points, points], scans, affine)
    assert compute_volume_ratio(result, draw_ball(points, 8)) == pytest.approx((10 / 8) ** 3, rel=0.15)


def test_a_masked_lesion_that_grows_without_mass_effect_is_not_shrunk():
    points = get_voxel_centers()
    lesions = [draw_ball(points, radius, (-6, 8, 0)) for radius in (4, 10)]
    scans = [draw_head(points) * (1 - lesion) + 260 * lesion for lesion in lesions]
    masked = register_phantoms([points, points], scans, tumors=[lesion > 0 for lesion in lesions])
    unmasked = register_phantoms([points, points], scans)
    # The unequal masks bias the local mean at the core's edge. 15% is a quarter of a voxel in the radius.
    assert compute_volume_ratio(masked, lesions[1]) == pytest.approx(1, abs=0.15)
    positions = [result.scans[1].to_mean(points[lesions[1] > 0].T) for result in (masked, unmasked)]
    assert abs(positions[0] - positions[1]).max() > 0.1


RESAMPLE_SCRIPT = """
import itertools, sys, SimpleITK as sitk
for labels, field, output in itertools.batched(sys.argv[2:], 3):
    transform = sitk.DisplacementFieldTransform(sitk.ReadImage(field, sitk.sitkVectorFloat64))
    sitk.WriteImage(sitk.Resample(sitk.ReadImage(labels), sitk.ReadImage(sys.argv[1]), transform), output)
"""


@pytest.mark.parametrize(("scan_count", "degrees"), [(3, 0), (2, 30)])
def test_saved_fields_give_the_saved_images_and_warp_labels_in_a_new_process(tmp_path, scan_count, degrees):
    affine = phantom.build_rigid_affine((degrees / 3, 0, degrees)) @ AFFINE
    point_sets = [get_voxel_centers(shift, affine) for shift in [(0, 0, 0), (4, -2, 3), (-2, 4, -3)][:scan_count]]
    mean, entries = save_result(register_phantoms(point_sets, affine=affine), tmp_path)
    assert_itk_reproduces_warped_images(mean, entries)
    paths, script_arguments = [tmp_path / f"labels{number}.nii" for number in range(scan_count)], []
    for points, entry, path in zip(point_sets, entries, paths, strict=True):
        nib.save(build_nifti(draw_ball(points, 9, MARKER) > 0.5, affine), path)
        script_arguments += [path, entry["to_mean"], path]
    subprocess.run([sys.executable, "-c", RESAMPLE_SCRIPT, mean, *script_arguments], check=True)
    centroids = [nib.affines.apply_affine(affine, center_of_mass(nib.load(path).get_fdata())) for path in paths]
    assert np.ptp(centroids, axis=0).max() < 1


def test_a_surgery_splits_groups_and_same_day_and_unpaired_sessions_are_excluded():
    days = {"a": 0, "b": 100, "same day": 150, "c": 300, "d": 400, "unpaired": 700}
    records = [SessionRecord("p", Date(day), session) for session, day in days.items()]
    grouping = build_groups([Subject("p", records, [Date(150), Date(500)])], GroupingRules(group_size=2))
    assert [[record.session for record in group.records] for group in grouping.groups] == [["a", "b"], ["c", "d"]]
    assert [record.session for record in grouping.excluded] == ["same day", "unpaired"]


def test_each_session_keeps_its_small_large_or_empty_lesion_mask():
    points = get_voxel_centers()
    masks = [draw_ball(points, radius, (-6, 8, 0)) > 0.5 for radius in (4, 10, 0)]
    result = register_phantoms([points] * 3, [draw_head(points) + 100 * mask for mask in masks], tumors=masks)
    expected = [mask.sum() * 0.012 for mask in masks]
    assert [row.value for row in compute_group_metrics(result) if row.metric == "tumor_ml"] == pytest.approx(expected)
    assert [scan.warped_tumor.nonzero_ml for scan in result.scans] == pytest.approx(expected, rel=0.1)


def test_a_ring_shaped_tumor_is_filled_and_an_absent_class_has_no_dice():
    points = get_voxel_centers()
    ring = (draw_ball(points, 11) > 0.5) & (draw_ball(points, 6) < 0.5)
    result = register_phantoms([points, points], tumors=[2 * ring] * 2, method="affine", screening=False)
    normalized = result.scans[0].session.normalized
    assert normalized.tumor_mask.nonzero_ml == pytest.approx((draw_ball(points, 11) > 0.5).sum() * 0.012)
    without_tumor = register_phantoms([points, points], tumors=[0 * ring] * 2, method="affine", screening=False)
    assert [row.value for row in compute_group_metrics(without_tumor) if row[:2] == ("dice", "tumor")] == [None]


def test_a_shape_not_divisible_by_the_stride_keeps_its_grid(tmp_path):
    shape = (33, 41, 25)
    result = register_phantoms([get_voxel_centers(shift, shape=shape) for shift in (0, 1)], method="groupnet")
    mean, entries = save_result(result, tmp_path)
    for path in (mean, *(entry[key] for entry in entries for key in ("warped", "jacobian"))):
        assert nib.load(path).shape == shape
        np.testing.assert_allclose(nib.load(path).affine, AFFINE, atol=1e-4)


@pytest.mark.parametrize("precision", ["float32", "float16"])
def test_the_networks_correlation_is_bounded_on_a_constant_block(precision):
    import torch

    from regpipe.training.losses.groupwise import local_correlation

    block = torch.nn.functional.pad(torch.full((2, 12, 12, 12), 3000.0), (6,) * 6)
    images = block.to(getattr(torch, precision)).requires_grad_()
    correlation = local_correlation(images, images.mean(0), 9)
    correlation.mean().backward()
    assert 0 <= correlation.min() <= correlation.max() <= 1
    assert images.grad.isfinite().all()
