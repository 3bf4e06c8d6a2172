"""Loading a result, and measuring it again with other inputs."""

import json
import shutil
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd
import phantom
import pytest
from scipy import ndimage
from typer.testing import CliRunner

import regpipe
from regpipe.cli.main import app
from regpipe.io.result import TABLE_NAMES

STORED = Path(__file__).parents[1] / "stored_formats/version1"


def save_like(reference, data, path):
    nib.save(nib.Nifti1Image(data, reference.affine), path)
    return path


def run_regpipe(*arguments):
    CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture(scope="module")
def series(tmp_path_factory):
    """A registered series with labels 1 (outer) and 2 (inner), regions and a dose. Returns it and its directory."""
    directory, scans = tmp_path_factory.mktemp("series"), phantom.simulate_series(3)
    phantom.save_scans(scans, directory)
    for index, scan in enumerate(scans):
        tumor = scan.tumor.get_fdata() > 0
        labels = tumor.astype(np.uint8) + ndimage.binary_erosion(tumor)
        save_like(scan.tumor, labels, directory / f"t{index}_tumor.nii.gz")
    brain = scans[0].brain
    dose = save_like(brain, np.float32(60 * brain.get_fdata()), directory / "dose.nii.gz")
    result = regpipe.register(
        sorted(directory.glob("*_image.nii.gz")),
        brain_masks=sorted(directory.glob("*_brain.nii.gz")),
        tumor_masks=sorted(directory.glob("*_tumor.nii.gz")),
        dates=["2021-01-01", "2021-04-11", "2021-10-28"],
        label_scheme="hd-glio",
        regions=brain,
        dose=dose,
        prescribed_dose=60,
        device="cpu",
    )
    result.save(directory / "result")
    return result, directory


@pytest.fixture
def directory(series, tmp_path):
    return shutil.copytree(series[1], tmp_path / "copy")


def test_loaded_result_gives_the_saved_tables_without_the_input_masks(series, directory):
    for path in [*directory.glob("t?_brain*"), *directory.glob("t?_tumor*"), directory / "dose.nii.gz"]:
        path.unlink()
    result, loaded = series[0], regpipe.load(directory / "result")
    assert (type(loaded), loaded.method, loaded.provenance) == (type(result), result.method, result.provenance)
    for name in TABLE_NAMES:
        actual, saved = loaded.get_table(name), pd.read_csv(directory / f"result/{name}.csv")
        pd.testing.assert_frame_equal(actual, result.get_table(name), rtol=1e-3, atol=0.01)
        assert list(actual) == list(saved)
        assert len(actual) == len(saved) > 0
    for key in ("warped", "warped_tumor", "infiltration", "log_jacobian"):
        image, expected = loaded.get_image(key, 3), nib.load(directory / f"result/scan3_{key}.nii.gz")
        np.testing.assert_allclose(image.affine, expected.affine, atol=1e-4)
        assert np.mean(~np.isclose(image.get_fdata(), expected.get_fdata(), rtol=0.01, atol=0.02)) < 1e-4


def test_consecutive_rows_add_up_and_tables_agree(series):
    growth, consecutive, volumes, regions = map(
        series[0].get_table, ("growth", "growth_consecutive", "volumes", "regions")
    )
    assert consecutive[["first_scan", "later_scan", "days"]].to_numpy().tolist() == [[1, 2, 100], [2, 3, 200]]
    for column in ("change_ml", "expansion_ml", "net_infiltration_ml"):
        assert consecutive[column].sum() == pytest.approx(growth[column].iloc[-1], abs=0.002)
    last = volumes[volumes.scan == 3].set_index("compartment").volume_ml
    assert last.whole_tumor == pytest.approx(growth.tumor_ml.iloc[-1], abs=0.001)
    assert last.edema + last.enhancing == pytest.approx(last.whole_tumor, abs=0.001)
    assert regions.query("scan == 3 and compartment == 'enhancing'").volume_ml.sum() == pytest.approx(last.enhancing)
    assert regions[regions.scan == 3].infiltration_ml.sum() == pytest.approx(growth.infiltration_ml[1], abs=0.001)
    assert set(series[0].get_table("recurrence").recurrence_class) == {"central"}


def test_measure_applies_another_scheme_in_place_and_keeps_the_fields(series, directory):
    fields = [nib.load(directory / f"result/scan2_{key}.nii.gz").get_fdata() for key in ("to_mean", "from_mean")]
    run_regpipe("measure", directory / "result", "--label-scheme", "1=edema,2=cavity")
    edema_ml = series[0].get_table("volumes").query("compartment == 'edema'").volume_ml.tolist()
    assert pd.read_csv(directory / "result/growth.csv").tumor_ml.tolist() == pytest.approx(edema_ml[1:], abs=0.001)
    for key, expected in zip(("to_mean", "from_mean"), fields, strict=True):
        np.testing.assert_array_equal(nib.load(directory / f"result/scan2_{key}.nii.gz").get_fdata(), expected)


def test_ambiguous_labels_withhold_the_tumor_until_a_scheme_is_given(series, directory):
    paths = {kind: sorted(directory.glob(f"t[02]_{kind}.nii.gz")) for kind in ("image", "brain", "tumor")}
    for path in paths["tumor"]:
        labels = nib.load(path).get_fdata()
        save_like(nib.load(path), np.int16([0, 2, 4])[labels.astype(int)], path)
    regpipe.register(paths["image"], brain_masks=paths["brain"], tumor_masks=paths["tumor"]).save(directory / "new")
    growth = pd.read_csv(directory / "new/growth.csv").iloc[0]
    assert growth["flags"] == "ambiguous_labels"
    assert growth[["tumor_ml", "expansion_ml"]].isna().all()
    assert "tumor_ml" not in (directory / "new/metrics.csv").read_text()

    run_regpipe("measure", directory / "new", "--label-scheme", "brats2021")
    growth = pd.read_csv(directory / "new/growth.csv").iloc[0]
    assert pd.isna(growth["flags"])
    assert growth.tumor_ml == pytest.approx(series[0].get_table().tumor_ml[1], abs=0.001)


def test_measure_replaces_one_mask_and_leaves_the_source_unchanged(series, directory):
    image, before = nib.load(directory / "t2_tumor.nii.gz"), (directory / "result/growth.csv").read_text()
    corrected = save_like(image, np.uint8(image.get_fdata() == 2), directory / "corrected.nii.gz")
    run_regpipe("measure", directory / "result", "--tumor-masks", "-", "-", corrected, "--out", directory / "new")
    original = series[0].get_table("volumes").set_index(["scan", "compartment"]).volume_ml
    growth = pd.read_csv(directory / "new/growth.csv")
    assert growth.tumor_ml.tolist() == pytest.approx([original[2, "whole_tumor"], original[3, "enhancing"]], abs=0.001)
    assert pd.read_csv(directory / "new/volumes.csv").query("scan == 3").compartment.tolist() == ["whole_tumor"]
    assert (directory / "result/growth.csv").read_text() == before
    relabeled = regpipe.load(directory / "new").replace_inputs(label_scheme="1=cavity,2=enhancing")
    assert relabeled.get_table().tumor_ml[1] == growth.tumor_ml[1]


@pytest.mark.parametrize(
    ("column", "factor", "options", "message"),
    [
        ("dose", 6000, {"prescribed_dose": 60}, "maximum of 6000 does not fit the prescribed dose of 60"),
        ("dose", 60, {}, "up to 60, but no prescription"),
        ("regions", 0.37, {}, "from 0 to 0.37 that are not region labels"),
        ("target", 0, {}, "only zeros"),
    ],
)
def test_invalid_map_is_named_with_its_values(series, tmp_path, column, factor, options, message):
    brain = nib.load(series[1] / "t0_brain.nii.gz")
    path = save_like(brain, np.float32(factor * brain.get_fdata()), tmp_path / "map.nii.gz")
    with pytest.raises(regpipe.InputError, match=f"map.nii.gz: .*{message}"):
        series[0].replace_inputs(**{column: path}, **options)


def test_new_masks_are_checked_and_a_correction_clears_the_flag(series):
    first, _, last = sorted(series[1].glob("t?_tumor.nii.gz"))
    image = nib.load(last)
    shifted = nib.Nifti1Image(image.get_fdata(), phantom.build_rigid_affine(shift=(-34, 0, 0)) @ image.affine)
    with pytest.raises(regpipe.InputError, match="the tumor mask"):
        series[0].replace_inputs(tumor_masks=[first, None, shifted])
    flagged = series[0].replace_inputs(tumor_masks=[None, None, shifted], screening=False)
    assert "tumor_mask" in flagged.get_table()["flags"][1]
    assert flagged.replace_inputs(tumor_masks=[None, None, last]).get_table()["flags"].tolist() == ["", ""]


def test_map_in_another_space_is_rejected(series):
    brain = nib.load(series[1] / "t0_brain.nii.gz")
    shifted = nib.Nifti1Image(brain.get_fdata(), phantom.build_rigid_affine(shift=(200, 0, 0)) @ brain.affine)
    with pytest.raises(regpipe.InputError, match="only 0% of it lies on"):
        series[0].replace_inputs(target=shifted)


def test_missing_scan_and_damaged_manifest_are_named(directory):
    (directory / "t1_image.nii.gz").unlink()
    with pytest.raises(regpipe.InputError, match=r"t1_image.nii.gz: no such file"):
        regpipe.load(directory / "result")
    manifest = json.loads((path := directory / "result/result.json").read_text())
    path.write_text(json.dumps(manifest | {"issues": [1]}))
    with pytest.raises(regpipe.InputError, match=r"result.json: is damaged"):
        regpipe.load(directory / "result")


def test_result_of_version_0_1_loads_with_approximate_masks_until_the_originals_are_given():
    loaded, stored = regpipe.load(STORED / "result"), pd.read_csv(STORED / "result/growth.csv")
    assert [issue.check for issue in loaded.issues] == ["restored_masks"]
    assert loaded.get_table().tumor_ml.tolist() == pytest.approx(stored.tumor_ml.tolist(), rel=0.1)
    with pytest.raises(regpipe.InputError, match="masks are binary"):
        loaded.replace_inputs(label_scheme="hd-glio")
    exact = loaded.replace_inputs(tumor_masks=sorted(STORED.glob("scans/*_tumor*")))
    assert not exact.issues
    for column in ("days", "tumor_ml"):
        assert exact.get_table()[column].tolist() == pytest.approx(stored[column].tolist(), abs=0.001)


def test_interval_of_version_0_1_loads_with_its_sessions_and_affines():
    (directory,) = STORED.glob("pipeline/sub-001/intervals/*")
    loaded = regpipe.load(directory)
    assert loaded.get_table().later_session.tolist() == ["v2", "v3"]
    mask = nib.load(STORED / "pipeline/sub-001/ses-v3/anat/sub-001_ses-v3_label-tumor_mask.nii.gz")
    expected_ml = mask.get_fdata().sum() * abs(np.linalg.det(mask.affine)) / 1000
    assert loaded.get_table().tumor_ml[1] == pytest.approx(expected_ml, abs=0.001)
    affines = json.loads((STORED / "pipeline/sub-001/alignment.json").read_text())["linears"]
    for scan, expected in zip(loaded.scans, np.array(affines), strict=True):
        np.testing.assert_allclose(scan.affine[:3, :3], expected[:3, :3], atol=0.02)
        np.testing.assert_allclose(scan.affine[:3, 3], expected[:3, 3], atol=1.5)
