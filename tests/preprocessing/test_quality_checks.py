"""Each input error gets its outcome, and unusual but valid input gets no issue."""

import json
import re
from dataclasses import replace
from functools import cache

import nibabel as nib
import numpy as np
import phantom
import pytest
from preprocessing.head_phantom import build_bias_field, build_head
from preprocessing.phantom_sessions import read_phantom

import regpipe
from regpipe.core.affine import build_affine
from regpipe.core.kernels.backend import get_numpy_backend
from regpipe.core.resampling import resample_volume
from regpipe.core.velocity import VelocityFields
from regpipe.core.volume import Volume
from regpipe.data.alignment import LinearAlignment
from regpipe.data.options import Options
from regpipe.data.session import Session
from regpipe.errors import ImplausibleError, InputError
from regpipe.io import icbm
from regpipe.io.session import read_session
from regpipe.pipeline.subject import prepare_series
from regpipe.preprocessing.alignment import align_sessions
from regpipe.preprocessing.quality.lesion_map import LesionMap
from regpipe.preprocessing.rigid_alignment import search
from regpipe.preprocessing.segmentation.tissue.labels import segment_tissue
from regpipe.preprocessing.session import check_session
from regpipe.registration.group import register_group
from regpipe.registration.method import load_method
from regpipe.registration.stack import build_image_stack

VOLUME_FIELDS = ("image", "brain_mask", "tumor_mask")


@pytest.fixture(autouse=True)
def short_search(monkeypatch):
    monkeypatch.setattr(search, "_SEARCH_ANGLES", [0])


@cache
def simulate_scan(index):
    pose = phantom.build_rigid_affine((index, 0, -index), (0, index, 0))
    return phantom.simulate_scan(index / 2, 11 + 2.5 * index, pose, seed=index)


@cache
def build_session(index):
    return replace(read_phantom(simulate_scan(index)), tissue_labels=None, tumor_labels=None)


def edit_volumes(session, edit, names=VOLUME_FIELDS):
    return replace(session, **{name: edit(getattr(session, name)) for name in names})


def flip_voxels(volume, axis=2):
    return volume.with_data(np.flip(volume.data, axis).copy())


def scale_header(session, factors):
    grid = session.image.grid
    scaled = grid.transform(grid.affine @ build_affine(factors) @ grid.inverse)
    return edit_volumes(session, lambda volume: Volume(volume.data, scaled))


def scale_scan(scan, factor):
    images = (scan.image, scan.brain, scan.tumor, scan.labels)
    scaled = (nib.Nifti1Image(image.dataobj, build_affine(factor) @ image.affine) for image in images)
    return phantom.PhantomScan(*scaled, factor * scan.landmarks)


def build_adult_session(index):
    """The voxel size is checked only in a brain of an adult's size."""
    return scale_header(build_session(index), 1.3)


def list_issues(sessions, **options):
    checked, _ = align_sessions(list(map(check_session, sessions)), Options(**options))
    return [(index, issue.check, issue.severity) for index, session in enumerate(checked) for issue in session.issues]


def test_growing_tumor_gives_no_issue_and_records_measurements():
    sessions, _ = align_sessions([check_session(build_session(index)) for index in range(3)], Options())
    assert not any(session.issues for session in sessions)
    values = sessions[0].measurements
    assert values["brain_ml"] == pytest.approx(4 / 3 * np.pi * phantom.RADII.prod() / 1000, rel=0.01)
    assert values["slice_spacing_mm"] == pytest.approx(2.2)
    assert min(values["correlation"], values["brain_coverage"]) > 0.9
    assert values["lesion_dice"] > 0.8


@pytest.mark.parametrize("axis", range(3))
def test_mirrored_session_is_excluded(axis):
    sessions = [build_session(0), edit_volumes(build_session(1), lambda v: flip_voxels(v, axis)), build_session(2)]
    assert list_issues(sessions) == [(1, "mirrored", "error")]


def test_both_sessions_of_a_mirrored_pair_are_named():
    sessions = [build_session(0), edit_volumes(build_session(1), flip_voxels)]
    assert list_issues(sessions) == [(0, "mirrored", "error"), (1, "mirrored", "error")]


@pytest.mark.parametrize("factors", [(1.03, 1.03, 1.03), (0.88, 1, 1), (1, 1.07, 1.07)])
def test_wrong_voxel_size_is_recovered_from_the_majority(factors):
    inputs = [scale_header(build_adult_session(0), factors), build_adult_session(1), build_adult_session(2)]
    sessions, _ = align_sessions(inputs, Options())
    assert [[issue.check for issue in session.issues] for session in sessions] == [["rescaled"], [], []]
    np.testing.assert_allclose(np.multiply(sessions[0].spacing_factors, factors), 1, atol=0.008)


def test_pair_with_a_large_difference_in_scale_is_rejected():
    sessions = [build_adult_session(0), scale_header(build_adult_session(1), (1.15, 1, 1))]
    assert list_issues(sessions) == [(0, "scale", "error"), (1, "scale", "error")]


def test_figures_of_a_rescaled_session_are_in_true_units_and_its_field_fits_its_file(tmp_path):
    scans = [scale_scan(simulate_scan(0), 1.3), scale_scan(simulate_scan(1), 1.3 * 1.03)]
    result = regpipe.register(**phantom.build_inputs(scans))
    assert phantom.compute_landmark_error(result, scans) < 0.4
    manifest = json.loads(result.save(tmp_path).read_text())
    assert [issue["session"] for issue in manifest["issues"] if issue["check"] == "rescaled"] == ["scan 2"]
    header, cells = (line.split(",") for line in (tmp_path / "growth.csv").read_text().splitlines())
    row = dict(zip(header, cells, strict=True))
    assert float(row["tumor_ml"]) == pytest.approx(build_adult_session(1).tumor_mask.nonzero_ml, rel=0.025)
    assert not row["flags"]
    assert regpipe.load(tmp_path).scans[1].session.spacing_factors == result.scans[1].session.spacing_factors
    assert "voxel size along all axes" in (tmp_path / "report.html").read_text()


def test_reoriented_and_requantized_copy_is_a_duplicate():
    session = build_session(0)
    grid = session.image.grid.reorient(session.image.grid.affine[:, [1, 2, 0, 3]] * (-1, 1, 1, 1))
    copy = edit_volumes(session, lambda volume: resample_volume(volume, grid))
    copy = replace(copy, image=copy.image.with_data(np.rint(2 * copy.image.data)))
    assert list_issues([session, build_session(1), copy]) == [(2, "duplicate", "error")]
    assert list_issues([session, copy], screening=False) == [(1, "duplicate", "warning")]


def test_copy_at_another_position_is_registered_with_a_warning():
    motion = phantom.build_rigid_affine((0, 0, 5), (3, 0, 0))
    moved = edit_volumes(build_session(0), lambda volume: Volume(volume.data, volume.grid.transform(motion)))
    assert list_issues([build_session(0), moved]) == [(1, "moved_duplicate", "warning")]


@pytest.mark.parametrize("names", [VOLUME_FIELDS, ["brain_mask"], ["image"]], ids=["field_of_view", "mask", "image"])
def test_missing_part_of_the_brain_is_reported(names):
    is_kept = build_session(1).image.grid.get_points()[1] > -30
    partial = edit_volumes(build_session(1), lambda volume: volume.with_data(volume.data * is_kept), names)
    sessions, _ = align_sessions([build_session(0), check_session(partial)], Options())
    assert [[issue.check for issue in session.issues] for session in sessions] == [[], ["brain_coverage"]]
    expected = is_kept[build_session(1).brain_mask.data].mean()
    assert sessions[1].measurements["brain_coverage"] == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize(("offset_mm", "is_truncated"), [(0, True), (22, False)])
def test_tumor_that_is_truncated_obliquely_inside_the_array_is_reported(offset_mm, is_truncated):
    session, normal = build_session(2), np.array([0.6, 0.8, 0])
    is_kept = np.tensordot(normal, session.image.grid.get_points(), 1) < normal @ phantom.TUMOR_CENTER + offset_mm
    session = check_session(edit_volumes(session, lambda volume: volume.with_data(volume.data * is_kept)))
    assert [issue.check for issue in session.issues] == ["coverage"] * is_truncated


@pytest.mark.parametrize(
    "edit",
    [flip_voxels, lambda mask: mask.with_data(np.roll(mask.data, 5, axis=1))],
    ids=["flipped", "shifted"],
)
def test_misplaced_tumor_mask_is_rejected_by_its_file_name(edit, tmp_path):
    session = replace(edit_volumes(build_session(2), edit, ["tumor_mask"]), paths={"tumor_mask": tmp_path / "seg.nii"})
    with pytest.raises(ImplausibleError, match=r"(?s)seg\.nii: .*tumor mask.*--no-screening"):
        prepare_series([build_session(0), session], Options(space="auto"))


def test_swapped_tumor_masks_are_rejected():
    first, later = build_session(0), build_session(2)
    sessions = [replace(first, tumor_mask=later.tumor_mask), replace(later, tumor_mask=first.tumor_mask)]
    assert list_issues(sessions) == [(0, "tumor_mask", "error"), (1, "tumor_mask", "error")]


def test_tumor_mask_of_an_earlier_session_is_doubtful():
    sessions = [build_session(0), replace(build_session(2), tumor_mask=build_session(0).tumor_mask)]
    assert list_issues(sessions) == [(1, "doubtful_mask", "warning")]


def test_empty_first_mask_withholds_infiltration_but_not_expansion():
    scans = [phantom.simulate_scan(push_mm, tumor_mm=20, seed=seed) for seed, push_mm in enumerate((0, 3))]
    inputs = phantom.build_inputs(scans)
    expected = regpipe.register(**inputs).get_table().iloc[0]
    inputs["tumor_masks"] = [nib.Nifti1Image(np.zeros(phantom.SHAPE, "u1"), scans[0].tumor.affine), scans[1].tumor]
    actual = regpipe.register(**inputs).get_table().iloc[0]
    assert actual["flags"] == "empty_first_mask"
    assert actual[["change_ml", "net_infiltration_ml", "net_infiltration_low_ml"]].isna().all()
    assert actual.expansion_low_ml < expected.expansion_ml < actual.expansion_high_ml


def test_empty_later_mask_has_no_volume_and_is_no_response():
    scans = [phantom.simulate_scan(tumor_mm=20, seed=seed) for seed in (0, 1)]
    empty = nib.Nifti1Image(np.zeros(phantom.SHAPE, "u1"), scans[0].tumor.affine)
    result = regpipe.register(**phantom.build_inputs(scans) | {"tumor_masks": [scans[0].tumor, empty]})
    growth = result.get_table().iloc[0]
    assert (growth["flags"], growth.tumor_ml) == ("empty_mask", 0)
    assert growth[["change_ml", "expansion_ml"]].isna().all()
    assert result.get_table("volumes").query("scan == 2").volume_ml.isna().all()


def test_masks_of_the_core_alone_are_valid():
    def keep_core(session):
        offsets = session.image.grid.get_points().T - session.tumor_mask.centroid - (2, 0, 0)
        radius_mm = 0.7 * np.cbrt(750 / np.pi * session.tumor_mask.nonzero_ml)
        return replace(session, tumor_mask=session.image.with_data(radius_mm > np.linalg.norm(offsets, axis=-1).T))

    assert not list_issues([keep_core(build_session(0)), keep_core(build_session(2))])


def test_brain_mask_as_tumor_mask_is_rejected():
    scan = scale_scan(simulate_scan(0), 1.3)
    with pytest.raises(ImplausibleError, match="too large for a tumor mask"):
        read_session({"flair": scan.image, "tumor_mask": scan.brain})


@pytest.mark.parametrize("numbers", [(1, 10, 2), (10, 2), (1, 3, 2), ("2020-03-01", "2021-01-09", "2020-12-02")])
def test_numbered_files_out_of_order_are_rejected_unless_dates_are_given(numbers):
    paths = [f"sub-01/t{number}_flair.nii.gz" for number in numbers]
    with pytest.raises(InputError, match=r"2_flair\.nii\.gz: is listed after"):
        regpipe.register(paths)
    with pytest.raises(InputError, match="no such file"):
        regpipe.register(paths, dates=range(len(paths)))


@pytest.mark.parametrize(
    ("spacing", "checks"),
    [((2, 2, 6), []), ((2, 6, 2), []), ((5, 2, 2), ["sagittal_slices"]), ((2, 2, 8), ["thick_slices"])],
)
def test_slices_are_reported_only_if_too_thick_for_a_figure(spacing, checks):
    shape = tuple((120 // np.array(spacing)).tolist())
    axes = phantom.build_rigid_affine((9, -6, 12))[:3, :3] * spacing
    scan = phantom.simulate_scan(affine=phantom.build_centered_affine(shape, axes), shape=shape)
    assert [issue.check for issue in check_session(read_phantom(scan)).issues] == checks


def test_labels_that_disagree_with_the_dates_are_reported():
    sessions = [replace(build_session(index), label=label) for index, label in enumerate(["v2", "v10", "v3"])]
    assert list_issues(sessions) == [(2, "session_order", "warning")]


@pytest.mark.parametrize(
    ("contrast", "csf", "gray", "white"), [("flair", 20, 110, 85), ("t1", 20, 75, 110), ("t2", 220, 110, 80)]
)
def test_primary_contrast_is_detected_and_orders_the_tissue_classes(contrast, csf, gray, white):
    head = build_head()
    to_template, grid = np.linalg.inv(head.template_affine), head.image.grid
    gm, wm = (resample_volume(v, grid, to_template).data for v in (icbm.load_gray_matter(), icbm.load_white_matter()))
    values = csf * (1 - gm - wm) + gray * gm + white * wm + np.random.default_rng(0).normal(0, 2, grid.shape)
    image = Volume((values * build_bias_field(grid) ** 0.3 * head.brain_mask.data).astype("f4"), grid)
    session = check_session(Session("scan", image, head.brain_mask))
    assert session.primary_contrast == contrast
    assert [issue.check for issue in session.issues] == ["primary_contrast"] * (contrast != "flair")

    labels = resample_volume(segment_tissue(session, "builtin").tissue_labels, grid).data
    assert np.mean(labels[wm > 0.9] == 2) > 0.8
    assert np.mean(labels[gm > 0.8] == 1) > 0.7
    alignment = LinearAlignment(grid.with_spacing(2).remove_shear(), [np.eye(4)])
    assert build_image_stack([session], alignment).has_bright_csf == (contrast == "t2")


def test_failed_template_fit_is_excluded_from_the_mean_space():
    fitted = replace(build_session(0), template_affine=build_affine(0.6))
    centered = replace(build_session(1), template_affine=build_affine(0.92)).add_issue("template", "is only centered")
    _, alignment = align_sessions([fitted, centered], Options())
    np.testing.assert_allclose(np.linalg.svd(alignment.affines[1][:3, :3])[1], 0.6, atol=1e-3)


def test_space_is_not_icbm_without_a_template_fit(tmp_path):
    scans = [scale_scan(simulate_scan(index), 0.7) for index in range(2)]
    result = regpipe.register(**phantom.build_inputs(scans), method="affine", space="icbm")
    assert [issue.check for issue in result.issues] == ["template", "template"]
    assert json.loads(result.save(tmp_path, report=False).read_text())["space"] == "scans"
    with pytest.raises(InputError, match="icbm is unavailable"):
        regpipe.apply(tmp_path, scans[0].image, source=1, target="icbm")


@pytest.mark.parametrize(("rate", "is_reported"), [(0.3, False), (3, True)])
def test_near_folding_is_reported_with_its_volume(rate, is_reported):
    """Along one axis, the velocity -`rate` x compresses the center by exp(-`rate`)."""
    sessions, alignment = align_sessions([build_session(0), build_session(1)], Options())

    def compress_center(stack):
        grid = stack.grid.with_spacing(3)
        offsets = np.indices(grid.shape, "f4") - np.reshape(grid.shape, (3, 1, 1, 1)) // 2
        values = np.zeros((2, 3, *grid.shape), "f4")
        values[0, 0] = -rate * offsets[0] * np.exp(-(offsets**2).sum(axis=0) / 50)
        values[1] = -values[0]
        return VelocityFields(values, grid, get_numpy_backend()).to_unfolded_deformations()

    registration = register_group(sessions, alignment, replace(load_method(Options()), run=compress_center))
    assert [issue.check for issue in registration.issues] == ["near_folding"] * is_reported
    assert not is_reported or re.search(r"weakened in [1-9]\d?\.\d ml", registration.issues[0].message)


def test_a_lesion_that_fills_a_quarter_of_the_brain_is_not_fitted_as_bias_field():
    session = read_phantom(phantom.simulate_scan(tumor_mm=31, noise=3))
    lesion_map = LesionMap.from_scan(session.normalized)
    assert session.tumor_mask.nonzero_ml > 0.25 * session.brain_mask.nonzero_ml
    assert lesion_map.lesion[lesion_map.tumor & (lesion_map.scores != 0)].mean() > 0.8
