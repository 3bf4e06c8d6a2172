import gc
import json
import weakref
from pathlib import Path

import nibabel as nib
import numpy as np
import phantom
import pytest
import SimpleITK
from ants_reference import resample_with_ants

import regpipe


@pytest.fixture(scope="module")
def distant_scans(tmp_path_factory):
    """Scans on oblique, flipped and permuted grids, far from each other and from the origin."""
    directory = tmp_path_factory.mktemp("scattered")
    layouts = [
        ((60, 66, 34), np.diag([-1.9, 2.1, 3.2]), (12, -9, 20), (400, -350, 90)),
        ((64, 48, 56), np.array([[0, 0, 2.1], [-2.0, 0, 0], [0, 2.2, 0]]), (-8, 5, -14), (-250, 30, -500)),
        ((54, 64, 50), np.diag([2.0, -2.0, 2.0]), (0, 0, 0), (0, 0, 0)),
    ]
    scans = []
    for session, (shape, axes, tilt, offset) in enumerate(layouts):
        affine = phantom.build_centered_affine(shape, phantom.build_rigid_affine(tilt)[:3, :3] @ axes, offset)
        pose = phantom.build_rigid_affine(np.array(tilt) / 2, offset)
        scans.append(phantom.simulate_scan(2 * session, 7 + 2 * session, pose, affine, shape, seed=session))
    arguments = phantom.save_scans(scans, directory)
    result = regpipe.register(arguments[:3], brain_masks=arguments[4:7], tumor_masks=arguments[8:])
    manifest = json.loads(result.save(directory / "out").read_text())
    entries = [{key: str(directory / "out" / name) for key, name in entry.items()} for entry in manifest["scans"]]
    return scans, result, str(directory / "out" / manifest["mean"]), entries


def read_itk_transform(path):
    return SimpleITK.DisplacementFieldTransform(SimpleITK.ReadImage(path, SimpleITK.sitkVectorFloat64))


def transform_with_itk(path, points):
    transform = read_itk_transform(path)
    return np.array([transform.TransformPoint(point) for point in points.tolist()])


def test_simpleitk_and_ants_reproduce_the_warped_scans(distant_scans):
    _, _, mean, entries = distant_scans
    for entry in entries:
        warped = nib.load(entry["warped"]).get_fdata()
        by_itk = SimpleITK.Resample(
            SimpleITK.ReadImage(entry["image"]), SimpleITK.ReadImage(mean), read_itk_transform(entry["to_mean"])
        )
        by_ants = resample_with_ants(entry["image"], mean, [entry["to_mean"]])
        assert warped.max() > 150
        assert abs(SimpleITK.GetArrayFromImage(by_itk).T - warped).max() < 0.1
        assert abs(by_ants - warped).max() < 0.1


def test_the_saved_fields_undo_each_other_and_link_the_scans(distant_scans):
    scans, _, _, entries = distant_scans
    last = scans[-1].landmarks.T * (-1, -1, 1)
    for scan, entry in zip(scans, entries, strict=True):
        start = scan.landmarks.T * (-1, -1, 1)
        in_mean = transform_with_itk(entry["from_mean"], start)
        assert np.linalg.norm(transform_with_itk(entry["to_mean"], in_mean) - start, axis=1).mean() < 0.05
        assert np.linalg.norm(transform_with_itk(entries[-1]["to_mean"], in_mean) - last, axis=1).mean() < 0.3


def test_the_jacobian_turns_mean_space_volumes_into_the_subjects(distant_scans):
    _, result, _, entries = distant_scans
    for scan, entry in zip(result.scans, entries, strict=True):
        jacobian, tumor = (nib.load(entry[key]).get_fdata() for key in ("jacobian", "warped_tumor"))
        ml = jacobian[tumor > 0].sum() * scan.grid.voxel_ml * np.linalg.det(scan.affine)
        assert ml == pytest.approx(scan.session.tumor_mask.nonzero_ml, rel=0.1)


def read_contents(directory):
    return {path.name: path.read_bytes() for path in Path(directory).iterdir()}


def test_the_same_input_gives_the_same_bytes_and_an_earlier_result_is_replaced_entirely(tmp_path):
    scans = phantom.simulate_series()
    (tmp_path / "a").mkdir()
    (tmp_path / "a" / "notes.txt").write_text("mine")
    regpipe.register(**phantom.build_inputs(scans)).save(tmp_path / "a")
    for name in "ab":
        regpipe.register(**phantom.build_inputs(scans[:2])).save(tmp_path / name, report=False)
    a, b = ({path.name: phantom.read_decompressed(path) for path in (tmp_path / name).iterdir()} for name in "ab")
    assert a == b | {"notes.txt": b"mine"}
    copy = nib.load(tmp_path / "b" / json.loads((tmp_path / "b" / "result.json").read_text())["scans"][1]["image"])
    np.testing.assert_array_equal(copy.get_fdata(), scans[1].image.get_fdata())


def test_inputs_and_earlier_results_survive_a_save_that_fails(tmp_path, monkeypatch):
    result = regpipe.register(**phantom.build_inputs(phantom.simulate_series(2)), method="affine")
    result.save(tmp_path, report=False)
    before = read_contents(tmp_path)
    again = regpipe.register(
        [tmp_path / f"scan{n}_warped.nii.gz" for n in (1, 2)],
        brain_masks=[tmp_path / f"scan{n}_warped_brain.nii.gz" for n in (1, 2)],
        method="affine",
    )
    with pytest.raises(regpipe.InputError, match="is an input"):
        again.save(tmp_path)

    def raise_full_disk(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("regpipe.pipeline.scan_outputs.write_field", raise_full_disk)
    with pytest.raises(OSError, match="No space"):
        result.save(tmp_path)
    assert read_contents(tmp_path) == before


@pytest.mark.parametrize("name", ["metrics.csv", "mean.nii.gz", "result.json"])
def test_a_file_of_the_users_is_not_overwritten(tmp_path, name):
    (tmp_path / name).write_text('{"format": 1}')
    with pytest.raises(regpipe.InputError, match=name):
        regpipe.register(**phantom.build_inputs(phantom.simulate_series(2)), method="affine").save(tmp_path)
    assert read_contents(tmp_path) == {name: b'{"format": 1}'}


def test_sheared_scans_with_a_tumor_of_one_voxel_give_files_that_itk_reads(tmp_path):
    affine = phantom.OBLIQUE_AFFINE.copy()
    affine[0, 1] += 0.1
    scans = [phantom.simulate_scan(tumor_mm=1.4, affine=affine, seed=seed) for seed in (0, 1)]
    regpipe.register(**phantom.build_inputs(scans)).save(tmp_path)
    point = np.array([[5.0, -8, 3]])
    for name in ("to_mean", "from_mean"):
        np.testing.assert_allclose(transform_with_itk(tmp_path / f"scan1_{name}.nii.gz", point), point, atol=0.3)
    assert SimpleITK.ReadImage(tmp_path / "mean.nii.gz").GetSize() == phantom.SHAPE


def test_a_file_of_the_users_under_a_scans_name_is_neither_replaced_nor_removed(tmp_path):
    scans = phantom.simulate_series(2)
    arguments = phantom.build_inputs(scans) | {"method": "affine"}
    user_file = tmp_path / "scan1_image.nii.gz"
    nib.save(scans[0].image, user_file)
    nib.save(scans[0].image, tmp_path / "first.nii.gz")
    nib.save(scans[1].image, tmp_path / "other.nii.gz")
    for first in (user_file, tmp_path / "first.nii.gz"):
        regpipe.register(**arguments | {"scans": [first, tmp_path / "other.nii.gz"]}).save(tmp_path, report=False)
    assert user_file.exists()
    with pytest.raises(regpipe.InputError, match=r"scan1_image\.nii\.gz: is not an output of this command"):
        regpipe.register(**arguments).save(tmp_path, report=False)


def test_images_written_in_slabs_equal_those_in_memory(tmp_path, monkeypatch):
    monkeypatch.setattr("regpipe.pipeline.scan_outputs._SLAB_VOXELS", 20_000)
    result = regpipe.register(**phantom.build_inputs(phantom.simulate_series(2)))
    result.save(tmp_path, report=False)
    for name, tolerance in (("warped", 0.02), ("jacobian", 6e-4)):
        saved = nib.load(tmp_path / f"scan2_{name}.nii.gz").get_fdata().T
        np.testing.assert_allclose(saved, getattr(result.scans[1], name).data, atol=tolerance)


def test_a_saved_result_is_freed_without_the_garbage_collector(tmp_path):
    """Arrays do not trigger a collection, so with a cycle a batch would keep all of its groups in memory."""
    arguments = phantom.save_scans(phantom.simulate_series(2), tmp_path)
    result = regpipe.register(arguments[:2], brain_masks=arguments[3:5], tumor_masks=arguments[6:])
    scan = weakref.ref(result.scans[0])
    result.save(tmp_path / "first")  # imports and compiling leave cycles of their user_file
    gc.collect()
    gc.disable()
    try:
        result.save(tmp_path / "second")
        del result
        assert scan() is None
    finally:
        gc.enable()
