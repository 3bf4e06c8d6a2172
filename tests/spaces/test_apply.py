"""A result of closed-form fields, on oblique grids that differ between scans, against ANTs."""

import json
import logging
import shutil
import subprocess
import sys
from dataclasses import replace
from itertools import permutations
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd
import phantom
import pytest
from ants_reference import resample_with_ants, transform_points_with_ants
from nibabel.affines import apply_affine
from scipy import ndimage

import regpipe
from regpipe import InputError
from regpipe.core.labels import classify_volume, is_label_map
from regpipe.io import icbm
from regpipe.spaces.apply import apply
from regpipe.spaces.transform import open_transform

LPS = np.array([-1, -1, 1])


def build_oblique_grid(shape, axes, degrees=(0, 0, 0), center=(0, 0, 0)):
    return shape, phantom.build_centered_affine(shape, phantom.build_rigid_affine(degrees)[:3, :3] @ axes, center)


AFFINES = {
    1: phantom.build_rigid_affine((10, -14, 20), (300, -250, 90)),
    2: phantom.build_rigid_affine((-12, 5, -9), (-150, 30, -400)) @ np.diag([0.9, 1.05, 0.95, 1]),
    3: phantom.build_rigid_affine((3, 2, 0), (4, -3, 2)),
}
GRIDS = {
    1: build_oblique_grid((30, 34, 14), np.diag([-1.9, 2.1, 4.5]), (12, -9, 20), AFFINES[1][:3, 3]),
    2: build_oblique_grid(
        (32, 24, 28), np.array([[0, 0, 2.1], [-2.0, 0, 0], [0, 2.2, 0]]), (-8, 5, -14), AFFINES[2][:3, 3]
    ),
    3: build_oblique_grid((60, 70, 26), np.diag([0.8, -0.8, 2.0]), (0, 4, 6)),
    "mean": build_oblique_grid((58, 62, 54), 2 * np.eye(3)),
    "icbm": build_oblique_grid((25, 30, 20), np.diag([2.5, 2, -3]), (5, 0, 5)),
}
SESSIONS = [{"session": session} for session in ("pre", "3", "mean")]


def compute_voxel_centers(shape, affine):
    return apply_affine(affine, np.moveaxis(np.indices(shape), 0, -1))


def transform_from_mean(scan, points):
    """x is displaced as a function of y, so that the inverse has a closed form too."""
    return apply_affine(AFFINES[scan], points + np.sin(points[..., 1:2] / 15 + scan) * (3, 0, 0))


def transform_to_mean(scan, points):
    points = apply_affine(np.linalg.inv(AFFINES[scan]), points)
    return points - np.sin(points[..., 1:2] / 15 + scan) * (3, 0, 0)


def save_field(path, transform, scan, shape, affine):
    control_points = compute_voxel_centers(shape, affine)
    image = nib.Nifti1Image(
        ((transform(scan, control_points) - control_points) * LPS)[:, :, :, None].astype("f4"), affine
    )
    image.header.set_intent("vector")
    nib.save(image, path)


def build_texture(space):
    shape, affine = GRIDS[space]
    return nib.Nifti1Image((100 + 20 * np.sin(compute_voxel_centers(shape, affine) / 6).sum(-1)).astype("f4"), affine)


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    directory = tmp_path_factory.mktemp("subject") / "result"
    directory.mkdir()
    nib.save(build_texture("mean"), directory / "mean.nii.gz")
    scans = []
    for scan, scan_affine in AFFINES.items():
        entry = {key: f"scan{scan}_{key}.nii.gz" for key in ("to_mean", "from_mean", "warped_brain")}
        scans.append(entry | {"image": f"../session{scan}/{'flair' if scan > 1 else 'first'}.nii.gz"})
        (directory / f"../session{scan}").mkdir()
        nib.save(build_texture(scan), directory / scans[-1]["image"])
        save_field(
            directory / entry["to_mean"], transform_from_mean, scan, *build_oblique_grid((41, 43, 39), 3 * np.eye(3))
        )
        field_grid = build_oblique_grid((45, 43, 41), np.diag([-3, 3, 3]), (9, -6, 12), scan_affine[:3, 3])
        save_field(directory / entry["from_mean"], transform_to_mean, scan, *field_grid)
    manifest = {"format": 1, "space": "icbm", "mean": "mean.nii.gz", "scans": scans, "visits": SESSIONS}
    (directory / "result.json").write_text(json.dumps(manifest))
    return directory


@pytest.fixture
def result_copy(result, tmp_path):
    return shutil.copytree(result.parent, tmp_path / "subject") / "result"


def qualify_name(space):
    return "space:mean" if space == "mean" else space


def list_field_paths(result, start, end):
    """The fields that ANTs takes to map points from `start` to `end`, and images from `end` to `start`."""
    steps = ((start, "from_mean"), (end, "to_mean"))
    return [str(result / f"scan{scan}_{key}.nii.gz") for scan, key in steps if scan in AFFINES]


def sample_points(space, point_count=40):
    in_mean = np.random.default_rng(0).uniform(-25, 25, (point_count, 3))
    return transform_from_mean(space, in_mean) if space in AFFINES else in_mean


def save_points(path, points):
    path.write_text("Landmark,X,Y,Z\n" + "".join(f"p{n},{x},{y},{z}\n" for n, (x, y, z) in enumerate(points * LPS)))
    return path


@pytest.mark.parametrize(("source", "target"), list(permutations(GRIDS, 2)))
def test_points_labels_and_images_match_ants_between_all_spaces(result, tmp_path, source, target):
    spaces = {"source": qualify_name(source), "target": qualify_name(target)}
    points = sample_points(source)
    apply(result, save_points(tmp_path / "in.csv", points), out=tmp_path / "out.csv", **spaces)
    transformed = pd.read_csv(tmp_path / "out.csv")[["X", "Y", "Z"]].to_numpy()
    np.testing.assert_allclose(transformed * LPS, sample_points(target), atol=0.05)
    if fields := list_field_paths(result, source, target):
        expected = transform_points_with_ants(points * LPS, fields)
        np.testing.assert_allclose(transformed, expected, atol=1e-3)

    image, labels, reference, field = (tmp_path / f"{stem}.nii.gz" for stem in ("image", "labels", "grid", "field"))
    label_map = np.array([0, 3, 17, 1002], "i2")[np.digitize(build_texture(source).get_fdata(), [80, 100, 120])]
    nib.save(build_texture(source), image)
    nib.save(nib.Nifti1Image(label_map, GRIDS[source][1]), labels)
    nib.save(build_texture(target), reference)
    spaces |= {"reference": reference} if target == "icbm" else {}
    warped_labels = apply(result, labels, **spaces)
    warped_image = apply(result, image, save_transform=field, **spaces).get_fdata()
    np.testing.assert_allclose(warped_labels.affine, GRIDS[target][1], atol=1e-4)
    assert warped_labels.get_data_dtype() == "i2"
    assert set(np.unique(warped_labels.dataobj)) == {0, 3, 17, 1002}
    for fields, tolerance in ((list_field_paths(result, target, source), 1e-4), ([str(field)], 1e-3)):
        assert (
            np.mean(resample_with_ants(labels, reference, fields, "nearestNeighbor") != warped_labels.dataobj)
            < tolerance
        )
        assert np.mean(abs(resample_with_ants(image, reference, fields) - warped_image) > 0.05) < tolerance


def test_command_reproduces_the_warped_image_of_a_registration(tmp_path):
    scans = [
        phantom.simulate_scan(),
        phantom.simulate_scan(4, 10, phantom.build_rigid_affine((4, -3, 5), (2, -3, 1)), seed=1),
    ]
    arguments = phantom.save_scans(scans, tmp_path)
    result = regpipe.register(arguments[:2], brain_masks=arguments[3:5], tumor_masks=arguments[6:])
    result.scans[1] = replace(result.scans[1], session=replace(result.scans[1].session, label="late"))
    result.save(tmp_path / "result", report=False)
    apply_arguments = [
        "apply",
        "result/result.json",
        arguments[1],
        "--from",
        "t1_image.nii.gz",
        "--to",
        "mean",
        "--out",
        "out.nii",
    ]
    command = Path(sys.executable).with_name("regpipe")
    process = subprocess.run([command, *apply_arguments], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert "treated as intensities" in process.stdout
    actual, expected = (nib.load(tmp_path / file).get_fdata() for file in ("out.nii", "result/scan2_warped.nii.gz"))
    assert abs(actual - expected).max() < 0.1 < expected.mean()
    transformed = open_transform(tmp_path / "result", 1, "late").points(scans[0].landmarks)
    assert np.linalg.norm(transformed - scans[1].landmarks, axis=0).mean() < 0.5
    with pytest.raises(InputError, match="template does not fit"):  # the phantom has a third of a brain's volume
        open_transform(tmp_path / "result", 1, "icbm").points(scans[0].landmarks)


def test_template_is_registered_to_a_mean_in_native_space(result_copy):
    from_icbm = phantom.build_rigid_affine((8, -5, 10), (3, 15, -6)) @ np.diag([0.88, 0.95, 0.9, 1])
    shape, affine = build_oblique_grid((60, 72, 50), np.diag([-2.8, 2.8, 3.4]), (-6, 4, 7))
    voxels = apply_affine(icbm.load_t1().grid.inverse @ np.linalg.inv(from_icbm), compute_voxel_centers(shape, affine))
    t1 = ndimage.map_coordinates(icbm.load_t1().data, np.moveaxis(voxels, -1, 0), order=1)
    brain = t1 > 0.1
    nib.save(nib.Nifti1Image((t1 - t1[brain].mean()) / t1[brain].std() * brain, affine), result_copy / "mean.nii.gz")
    for scan in AFFINES:
        nib.save(nib.Nifti1Image(brain.astype("u1"), affine), result_copy / f"scan{scan}_warped_brain.nii.gz")
    (result_copy / "result.json").write_text((result_copy / "result.json").read_text().replace('"icbm"', '"scans"'))

    points = 1.5 * sample_points("icbm")
    in_scan = open_transform(result_copy, "icbm", 1).points(points.T)
    assert np.linalg.norm(in_scan.T - transform_from_mean(1, apply_affine(from_icbm, points)), axis=1).max() < 1
    np.testing.assert_allclose(open_transform(result_copy, 1, "icbm").points(in_scan).T, points, atol=0.05)


def test_points_outside_the_fields_are_extrapolated_and_reported(result, tmp_path, caplog):
    in_mean = np.array([[5.0, 0, 3], [10, 5, -140], [130, -20, 0]])
    table = save_points(tmp_path / "far.csv", transform_from_mean(1, in_mean))
    transformed = apply(result, table, source=1, target=2)
    errors_mm = np.linalg.norm(list(transformed.values()) - transform_from_mean(2, in_mean), axis=1)
    assert errors_mm.max() < 3  # ANTs would not displace these two, an error of 700 mm
    assert "2 of 3 points lie outside the registered region, and are extrapolated (p1, p2)" in caplog.text


def test_scan_is_found_by_number_session_file_name_or_path_unless_ambiguous(result):
    def find_source(text):
        return open_transform(result, text, "icbm").source

    path = result.parent / "session2" / "flair.nii.gz"
    numbers = {"1": 1, "pre": 1, "first.nii.gz": 1, path: 2, str(path): 2, "session:3": 2, "scan:3": 3, 3: 3}
    assert {text: find_source(text).number for text in numbers} == numbers
    assert (find_source("ICBM"), find_source("space:mean")) == ("icbm", "mean")
    for text, suggestion in {"3": "scan:2 .* or scan:3", "flair.nii.gz": "scan:2", "mean": "space:mean or"}.items():
        with pytest.raises(InputError, match=f"more than one space. Write {suggestion}"):
            find_source(text)
    for text in ("4", 0, ""):
        with pytest.raises(InputError, match=r"not a space .* scan:1 \(session pre, first.nii.gz\)"):
            find_source(text)


def test_missing_scans_only_require_a_reference_grid(result_copy, result, tmp_path):
    for scan in AFFINES:
        shutil.rmtree(result_copy.parent / f"session{scan}")
    image, reference = result.parent / "session1" / "first.nii.gz", result.parent / "session2" / "flair.nii.gz"
    spaces = {"source": "first.nii.gz", "target": 2}
    with pytest.raises(InputError, match=r"flair.nii.gz: no such file.* --reference"):
        apply(result_copy, image, **spaces)
    expected = apply(result, image, **spaces).get_fdata()
    np.testing.assert_array_equal(apply(result_copy, image, reference=reference, **spaces).get_fdata(), expected)
    assert apply(result_copy, save_transform=tmp_path / "field.nii.gz", **spaces) is None
    assert np.mean(abs(resample_with_ants(image, reference, [str(tmp_path / "field.nii.gz")]) - expected) > 0.2) < 1e-3

    shutil.copytree(result.parent / "session3", result_copy.parent / "session2")
    with pytest.raises(InputError, match="its grid has changed"):
        apply(result_copy, image, **spaces)


def test_label_maps_are_distinguished_from_intensities():
    t1 = np.rint(255 * icbm.load_t1().data[::2, ::2, ::2]).astype("u1")
    regions = np.ravel_multi_index(np.indices(t1.shape) // 4, t1.shape) * (t1 > 0)
    assert all(map(is_label_map, (regions, regions.astype("f4"), t1 > 100, (t1 // 64) * 0.1)))
    assert not any(map(is_label_map, (t1, t1.astype("i2") - 1024, icbm.load_gray_matter().data[::2, ::2, ::2])))


def test_only_unambiguous_volumes_are_classified():
    t1 = np.rint(255 * icbm.load_t1().data[::3, ::3, ::3]).astype("u1")
    probabilities = icbm.load_gray_matter().data[::3, ::3, ::3]
    rng, voxels = np.random.default_rng(0), np.indices((30, 36, 32)).reshape(3, -1).T
    distances = np.linalg.norm(voxels[:, None] - rng.uniform(0, 30, (70, 3)), axis=2).reshape(30, 36, 32, -1)
    atlas = distances.argmin(axis=3)
    for volume in (atlas, atlas % 20, atlas.repeat(2, 0).astype("f4") * 1.0000001, t1 > 100, t1 // 64):
        assert classify_volume(volume) == "labels"
    for volume in (t1, np.rint(20 * probabilities) / 20, (t1 > 100) * 1e-5):
        assert classify_volume(volume) == "intensities"
    for volume in (t1.repeat(2, 0).repeat(2, 1).repeat(2, 2), np.rint(20 * probabilities), distances[..., 0] // 3):
        assert classify_volume(volume) == "ambiguous"


def test_ambiguous_volume_is_rejected_until_its_interpolation_is_given(result):
    image = nib.Nifti1Image(np.random.default_rng(0).integers(0, 20, GRIDS[1][0], "i2"), GRIDS[1][1])
    with pytest.raises(InputError, match=r"could be labels or intensities; give --labels .* or --no-labels"):
        apply(result, image, source=1, target=2)
    assert apply(result, image, source=1, target=2, labels=True).get_data_dtype() == "i2"


def test_other_columns_of_a_point_table_are_kept(result, tmp_path):
    (tmp_path / "in.csv").write_text("Rater;Z;Y;X;Landmark;Long Note;\nAB;3;2;1;tip;a, b;\n;;\n007;6;5;4;base\n")
    apply(result, tmp_path / "in.csv", source=1, target=1, out=tmp_path / "out.csv")
    assert (tmp_path / "out.csv").read_text().splitlines() == [
        "Landmark,X,Y,Z,Rater,Long Note",
        'tip,1.0,2.0,3.0,AB,"a, b"',
        "base,4.0,5.0,6.0,007,",
    ]


def test_slicer_points_are_written_as_a_table(result, tmp_path):
    (tmp_path / "in.fcsv").write_text("# CoordinateSystem = RAS\n1,1,2,3,0,0,0,1,1,1,0,tip,,\n")
    apply(result, tmp_path / "in.fcsv", source=1, target=1, out=tmp_path / "out.csv")
    assert (tmp_path / "out.csv").read_text() == "Landmark,X,Y,Z\ntip,-1.0,-2.0,3.0\n"


def test_large_labels_are_exact_and_interpolation_is_logged_or_overridden(result, caplog):
    caplog.set_level(logging.INFO, "regpipe")
    large_label = 614_454_277
    image = nib.Nifti1Image((build_texture(1).get_fdata() > 100).astype("u4") * large_label, GRIDS[1][1])
    assert np.unique(apply(result, image, source=1, target=2).dataobj).tolist() == [0, large_label]
    assert "treated as labels" in caplog.text
    assert len(np.unique(apply(result, image, source=1, target=2, labels=False).dataobj)) > 100
    values = apply(result, build_texture(1), source=1, target=2, labels=True).dataobj
    assert np.isin(values[values != 0], build_texture(1).dataobj).all()


def test_image_outside_the_output_grid_gives_a_warning(result, caplog):
    apply(result, build_texture(2), source=1, target=3)
    assert "entirely outside the output grid" in caplog.text


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"out": "in.nii.gz"}, "is an input"),
        ({"out": "new/../in.nii.gz"}, "is an input"),
        ({"out": "link.nii.gz"}, "is an input"),
        ({"out": "subject/session3/flair.nii.gz"}, "is an input"),
        ({"save_transform": "subject/result/scan3_to_mean.nii.gz"}, "is an input"),
        ({"out": "out.nii.gz", "save_transform": "./out.nii.gz"}, "different files"),
        ({"out": "out.csv"}, "ends in .nii.gz or .nii"),
        ({"item": None, "out": "out.nii.gz"}, "give an INPUT"),
        ({"item": "absent.nii.gz", "save_transform": "field.nii.gz"}, "no such file"),
        ({"result": "subject"}, "result.json: no such file"),
        ({"target": 3, "out": "out.nii.gz"}, "scan3_from_mean.nii.gz: .* damaged"),
    ],
)
def test_rejected_call_changes_no_file(result_copy, tmp_path, monkeypatch, options, cause):
    monkeypatch.chdir(tmp_path)
    nib.save(build_texture(1), "in.nii.gz")
    Path("link.nii.gz").symlink_to("in.nii.gz")
    damaged = result_copy / "scan3_from_mean.nii.gz"
    damaged.write_bytes(damaged.read_bytes()[:5000])
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.*")}
    with pytest.raises(InputError, match=cause):
        apply(**{"result": result_copy, "item": "in.nii.gz", "source": 1, "target": 2} | options)
    assert {path: path.read_bytes() for path in tmp_path.rglob("*.*")} == before
