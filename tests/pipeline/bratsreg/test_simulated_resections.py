import shutil

import nibabel as nib
import numpy as np
import pytest
from cli_helpers import invoke_cli
from phantom import read_decompressed
from scipy.ndimage import binary_erosion, distance_transform_edt, map_coordinates

from regpipe.core.affine import apply_affine
from regpipe.errors import InputError
from regpipe.io.bratsreg.layout import CHALLENGE_GRID
from regpipe.simulation.anatomy import read_anatomy, simulate_template_anatomy
from regpipe.simulation.bratsreg import write_resections
from regpipe.simulation.flow import solve_potential_flow
from regpipe.simulation.resection import NEAR_LANDMARK_COUNT, simulate_resection
from regpipe.simulation.surgery import Surgery


@pytest.fixture(scope="module")
def pair(segmented_case):
    return simulate_resection(read_anatomy(segmented_case, 2), CHALLENGE_GRID, np.random.default_rng(1))


def sample_points(data, grid, points):
    return map_coordinates(data.astype(float), apply_affine(grid.inverse, points), order=1)


def test_the_flow_out_of_a_sphere_is_that_of_a_point_source():
    offsets = np.indices((61, 61, 61)) - 30
    sphere = (np.linalg.norm(offsets, axis=0) < 4).astype(np.float32)
    flow = solve_potential_flow(sphere, reach=1000)
    assert flow[:, 30, 38, 30] == pytest.approx([0, sphere.sum() / (4 * np.pi * 8**2), 0], rel=0.03, abs=1e-3)


def test_files_have_the_challenges_names_and_header(resections):
    names = sorted(path.name for path in (resections / "BraTSReg_002").iterdir())
    suffixes = ["flair.nii.gz", "landmarks.csv", "t1.nii.gz", "t1ce.nii.gz", "t2.nii.gz"]
    assert names == [
        f"BraTSReg_002_{session}_{suffix}" for session in ("00_0000", f"01_{names[-1][16:20]}") for suffix in suffixes
    ]
    image = nib.load(resections / "BraTSReg_002" / names[0])
    assert (image.header["qform_code"], image.header["sform_code"], image.get_data_dtype()) == (0, 1, np.int16)
    assert image.affine[:3].tolist() == [[-4, 0, 0, 0], [0, -4, 0, 239], [0, 0, 4, 0]]
    table = resections / "BraTSReg_002" / names[1]
    assert table.read_text().startswith("Landmark,X,Y,Z\n1,")
    voxels = (np.loadtxt(table, delimiter=",", skiprows=1)[:, 1:] + [0, 239, 0]) / 4
    assert image.get_fdata()[tuple(np.rint(voxels).astype(int).T)].all()


def test_the_images_agree_best_at_the_landmarks(pair):
    patch = np.mgrid[-6:7:2, -6:7:2, -6:7:2].reshape(3, 1, -1)

    def sample_patches(scan, shift):
        points = (
            np.transpose([*scan.landmarks.values()])[:, NEAR_LANDMARK_COUNT:, None]
            + patch
            + np.reshape(shift, (3, 1, 1))
        )
        values = sample_points(scan.images["flair"].data, scan.tumor_mask.grid, points)
        return (values - values.mean(axis=1, keepdims=True)).ravel()

    shifts = [np.zeros(3), *0.7 * np.eye(3), *-0.7 * np.eye(3)]
    correlations = [np.corrcoef(sample_patches(pair[0], np.zeros(3)), sample_patches(pair[1], s))[0, 1] for s in shifts]
    assert np.argmax(correlations) == 0
    assert correlations[0] > 0.8


def test_tissue_collapses_toward_the_cavity(pair):
    dispersions = [
        np.transpose([*scan.landmarks.values()])[:, :NEAR_LANDMARK_COUNT].std(axis=1).prod() for scan in pair
    ]
    assert dispersions[1] < 0.9 * dispersions[0]
    distances = sample_points(
        distance_transform_edt(~pair[1].tumor_mask.data, 2),
        pair[1].tumor_mask.grid,
        np.transpose([*pair[1].landmarks.values()]),
    )
    assert np.median(distances[:NEAR_LANDMARK_COUNT]) < 15 < distances[NEAR_LANDMARK_COUNT:].min()


def test_the_template_cavity_contains_csf_and_reaches_the_cortex():
    rng = np.random.default_rng(0)
    anatomy = simulate_template_anatomy(rng, 3)
    surgery = Surgery.draw_random(anatomy, rng)
    images, abnormal = surgery.simulate_follow_up(rng)
    cavity = binary_erosion(surgery.distance < 0) & (anatomy.depth > 0)
    assert abnormal[cavity].all()
    assert surgery.distance[tuple(surgery.entry)] < 0
    assert np.median(images["t2"][cavity]) > 2
    assert max(np.median(images[name][cavity]) for name in ("t1", "t1ce")) < 0.65
    assert np.median(images["flair"][abs(surgery.distance - 1) < 1]) > 1.3


def test_the_seed_determines_the_files(segmented_case, resections, tmp_path):
    write_resections(tmp_path, 1, 0, [segmented_case], voxel_mm=4)
    files = list(tmp_path.glob("*/*"))
    assert len(files) == 12
    assert all(read_decompressed(path) == read_decompressed(resections / path.relative_to(tmp_path)) for path in files)


def test_unusable_anatomy_is_rejected(segmented_case, tmp_path):
    source, out = shutil.copytree(segmented_case, tmp_path / "source"), tmp_path / "out"
    with pytest.raises(InputError, match="--anatomy: has no effect without --resections"):
        invoke_cli("simulate", "--out", out, "--anatomy", source)
    labels = nib.load(source / "BraTS_1_seg.nii.gz")
    nib.save(nib.Nifti1Image(np.zeros(labels.shape, np.int16), labels.affine), labels.get_filename())
    with pytest.raises(InputError, match=r"seg.nii.gz: marks 0.0 ml"):
        invoke_cli("simulate", "--out", out, "--resections", "--anatomy", source)
    (source / "BraTS_1_t2.nii.gz").unlink()
    with pytest.raises(InputError, match=r"needs one file whose name ends in t2.nii.gz, and has 0"):
        invoke_cli("simulate", "--out", out, "--resections", "--anatomy", source)
    assert not out.exists()
