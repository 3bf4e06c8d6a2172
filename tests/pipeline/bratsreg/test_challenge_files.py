import csv
import shutil

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk  # noqa: N813
from cli_helpers import add_random_texture, invoke_cli
from scipy.spatial.transform import Rotation

from regpipe.comparison.metrics.landmarks import LandmarkScore, average_scores, score_landmarks
from regpipe.errors import InputError
from regpipe.io.bratsreg.layout import find_cases
from regpipe.io.bratsreg.sessions import read_case

CASE = "BraTSReg_001"
QUICK_OPTIONS = ["--method", "affine", "--no-optional-files"]


def find_file(directory, pattern):
    (path,) = directory.glob(pattern)
    return path


def read_points(path):
    return np.loadtxt(path, delimiter=",", skiprows=1)[:, 1:]


def write_points(path, lps):
    table = np.c_[1 : len(lps) + 1, lps]
    np.savetxt(path, table, ["%d", "%f", "%f", "%f"], ",", header="Landmark,X,Y,Z", comments="")


def read_scores(out):
    return {row["case"]: row for row in csv.DictReader((out / "scores.csv").read_text().splitlines())}


def read_transform(path):
    return sitk.DisplacementFieldTransform(sitk.ReadImage(path, sitk.sitkVectorFloat64))


def run_brats_reg(cases, out, *options):
    invoke_cli("brats-reg", cases, "--out", out, *options)


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("Bra*")}


@pytest.fixture
def case(resections, tmp_path):
    return shutil.copytree(resections / CASE, tmp_path / CASE)


@pytest.fixture(scope="module")
def submission(resections, tmp_path_factory):
    """A case on an oblique grid of unequal spacings, and the solver's files for it."""
    directory = shutil.copytree(resections / CASE, tmp_path_factory.mktemp("oblique") / CASE)
    affine = np.eye(4)
    affine[:3, :3] = Rotation.from_rotvec([0.2, -0.1, 0.3]).as_matrix() * [0.9, 1, 1.1]
    for path in directory.glob("*.nii.gz"):
        image = nib.load(path)
        nib.save(nib.Nifti1Image(np.asarray(image.dataobj), affine @ image.affine), path)
    for path in directory.glob("*.csv"):
        write_points(path, (read_points(path) * [-1, -1, 1]) @ affine[:3, :3].T * [-1, -1, 1])
    run_brats_reg(directory, out := directory.parent / "out")
    return directory, out


def test_scores_match_a_manual_calculation():
    baseline = {name: np.zeros(3) for name in "abc"}
    follow_up = {"c": np.array([0, 0, 2.0]), "b": np.array([0, 4.0, 0]), "a": np.array([3.0, 4, 0])}
    transformed = {"a": np.array([1.0, 0, 0]), "b": np.array([4.0, 0, 0]), "c": np.array([0, 6.0, 8])}
    assert score_landmarks(baseline, follow_up, transformed) == pytest.approx((4, 5, 1 / 3))
    assert average_scores([LandmarkScore(1, 2, 0), LandmarkScore(2, 2, 1), LandmarkScore(9, 2, 0.5)]) == pytest.approx(
        (4, 2, 0.5)
    )


def test_the_landmarks_come_close_to_the_baselines(submission):
    directory, out = submission
    baseline, follow_up = (read_points(find_file(directory, f"*_{session}_*.csv")) for session in ("00", "01"))
    before, after = (np.linalg.norm(p - baseline, axis=1) for p in (follow_up, read_points(out / f"{CASE}.csv")))
    assert np.median(after) < 1 < 3 < np.median(before)
    expected = [np.median(after), after.mean(), np.mean(after < before), np.median(before), before.mean()]
    for name in (CASE, "overall"):
        assert list(map(float, list(read_scores(out)[name].values())[2:])) == pytest.approx(expected, abs=1e-3)


def test_itk_reproduces_the_landmarks_in_both_directions(submission):
    directory, out = submission
    follow_up, transformed = read_points(find_file(directory, "*_01_*.csv")), read_points(out / f"{CASE}.csv")
    for name, start, end in (("f2b", follow_up, transformed), ("b2f", transformed, follow_up)):
        field = read_transform(out / f"{CASE}_df_{name}.nii.gz")
        assert np.linalg.norm([field.TransformPoint(p) for p in start] - end, axis=1).mean() < 0.15


@pytest.mark.parametrize("contrast", ["flair", "t1", "t1ce", "t2"])
def test_itk_reproduces_the_warped_follow_up(submission, contrast):
    directory, out = submission
    baseline, follow_up = (
        sitk.ReadImage(find_file(directory, f"*_{session}_*_{contrast}.nii.gz")) for session in ("00", "01")
    )
    field = read_transform(out / f"{CASE}_df_b2f.nii.gz")
    expected = sitk.Resample(follow_up, baseline, field, sitk.sitkLinear, 0, sitk.sitkFloat32)
    difference = sitk.ReadImage(out / f"{CASE}_{contrast}_f2b.nii.gz", sitk.sitkFloat32) - expected  # checks geometry
    assert abs(sitk.GetArrayFromImage(difference)).max() < 1e-3 * sitk.GetArrayFromImage(expected).max()


def test_detj_is_the_volume_change_from_baseline_to_follow_up(submission):
    directory, out = submission
    detj, field = sitk.ReadImage(out / f"{CASE}_detj.nii.gz"), read_transform(out / f"{CASE}_df_b2f.nii.gz")
    values = []
    for point in read_points(find_file(directory, "*_00_*.csv")):
        index, steps = np.array(detj.TransformPhysicalPointToIndex(point)), np.eye(3, dtype=int)
        neighbors = np.array([detj.TransformIndexToPhysicalPoint(i.tolist()) for i in (*index + steps, *index - steps)])
        moved = np.array([field.TransformPoint(p) for p in neighbors])
        values.append(np.linalg.det(moved[:3] - moved[3:]) / np.linalg.det(neighbors[:3] - neighbors[3:]))
        assert detj[index.tolist()] == pytest.approx(values[-1], abs=2e-3)
    assert np.std(values) > 0.03


def test_an_invalid_case_fails_alone_and_a_second_run_registers_only_changed_cases(resections, tmp_path):
    data, out = shutil.copytree(resections, tmp_path / "data"), tmp_path / "out"
    image = find_file(data, "BraTSReg_001/*_01_*_t2.nii.gz")
    image.write_bytes((contents := image.read_bytes())[:500])
    find_file(data, "BraTSReg_003/*_00_*.csv").unlink()

    def register_cases():
        run_brats_reg(data, out, *QUICK_OPTIONS, "--tumor-masks", data / "truth")
        return {path.name: path.stat().st_mtime_ns for path in out.glob("Bra*")}

    with pytest.raises(InputError, match=r"t2.nii.gz: the file is truncated.*\n1 of 3 cases failed"):
        register_cases()
    assert [row["status"] for row in read_scores(out).values()] == [
        "failed",
        "scored",
        "no baseline landmarks",
        "scored",
    ]
    first = {path.name: path.stat().st_mtime_ns for path in out.glob("*Bra*")}
    assert sorted(first) == [f"BraTSReg_00{n}{suffix}" for n in (2, 3) for suffix in (".csv", "_detj.nii.gz")]

    image.write_bytes(contents)
    landmarks = find_file(data, "BraTSReg_003/*.csv")
    write_points(landmarks, read_points(landmarks)[:7])
    second = register_cases()
    assert [second[name] == first[name] for name in sorted(first)] == [True, True, False, False]
    assert len(read_points(out / "BraTSReg_003.csv")) == 7
    assert read_scores(out)[CASE]["status"] == "scored"


def test_files_of_an_earlier_method_are_removed(submission, tmp_path):
    out = shutil.copytree(submission[1], tmp_path / "out")
    run_brats_reg(submission[0], out, *QUICK_OPTIONS)
    assert sorted(path.name for path in out.glob("Bra*")) == [f"{CASE}.csv", f"{CASE}_detj.nii.gz"]
    assert nib.load(out / f"{CASE}_detj.nii.gz").get_fdata()[30, 30, 20] == pytest.approx(1, abs=1e-3)


def test_a_case_is_registered_again_after_the_source_changes(case, tmp_path, monkeypatch):
    write_times = []
    for digest in ("old", "old", "new"):
        monkeypatch.setattr("regpipe.pipeline.bratsreg.run.compute_source_digest", lambda digest=digest: digest)
        run_brats_reg(case, tmp_path / "out", *QUICK_OPTIONS)
        write_times.append((tmp_path / f"out/{CASE}.csv").stat().st_mtime_ns)
    assert write_times[0] == write_times[1] != write_times[2]


def test_a_missing_mask_is_an_error_that_keeps_the_earlier_files(submission, tmp_path):
    out = shutil.copytree(submission[1], tmp_path / "out")
    with pytest.raises(InputError, match=r"00_0000_tumor.nii.gz: no such file"):
        run_brats_reg(submission[0], out, "--tumor-masks", tmp_path)
    assert len(list(out.glob("Bra*"))) == 8


@pytest.mark.parametrize("name", ["scores.csv", f"{CASE}.csv", f"{CASE}_t1_f2b.nii.gz"])
def test_a_file_of_the_user_is_not_overwritten(case, tmp_path, name):
    (tmp_path / name).write_text("original")
    with pytest.raises(InputError, match=f"{name}: is not an output of this command"):
        run_brats_reg(case, tmp_path)
    assert (tmp_path / name).read_text() == "original"


def test_an_optional_file_that_the_earlier_run_did_not_write_is_kept(case, tmp_path):
    run_brats_reg(case, out := tmp_path / "out", *QUICK_OPTIONS)
    (path := out / f"{CASE}_df_b2f.nii.gz").write_text("original")
    run_brats_reg(case, out, *QUICK_OPTIONS, "--preserve-tumor-volume")
    with pytest.raises(InputError, match="is not an output of this command"):
        run_brats_reg(case, out, "--method", "affine")
    assert path.read_text() == "original"


def test_an_inconsistent_case_keeps_its_earlier_files_unless_screening_is_off(case, tmp_path):
    run_brats_reg(case, out := tmp_path / "out", *QUICK_OPTIONS)
    earlier_files = read_files(out)
    add_random_texture(find_file(case, "*_01_*_flair.nii.gz"))
    with pytest.raises(InputError, match=r"flair.nii.gz: does not match(.|\n)*--no-screening"):
        run_brats_reg(case, out, *QUICK_OPTIONS)
    assert read_files(out) == earlier_files
    assert read_scores(out)[CASE]["status"] == "failed"

    run_brats_reg(case, out, *QUICK_OPTIONS, "--no-screening")
    assert read_scores(out)[CASE]["status"] == "scored"
    assert read_files(out) != earlier_files


def shift_header(path):
    image = nib.load(path)
    nib.save(nib.Nifti1Image(np.asarray(image.dataobj), image.affine + np.eye(4, k=3)), path)


def add_skull(path):
    image = nib.load(path)
    nib.save(nib.Nifti1Image(image.get_fdata() + np.random.default_rng(0).random(image.shape), image.affine), path)


@pytest.mark.parametrize(
    ("pattern", "corrupt", "message"),
    [
        ("*_00_*_t1.nii.gz", lambda path: path.unlink(), "00_0000_t1.nii.gz: no such file"),
        ("*_01_*.csv", lambda path: path.unlink(), "landmarks.csv: no such file"),
        ("*_01_*.csv", lambda path: path.with_stem(f"{CASE}_01_9999_landmarks").touch(), "more than one follow-up"),
        ("*_00_*.csv", lambda path: write_points(path, read_points(path)[:49]), "has no row for landmark 50 of"),
        ("*_01_*.csv", lambda path: write_points(path, abs(read_points(path))), "landmark 1 lies outside the image"),
        ("*_01_*.csv", lambda path: path.write_text("Landmark,X,Y,Z\n1,2,?,4"), r"csv, row 2: y '\?' is not a number"),
        ("*_01_*_t2.nii.gz", shift_header, "t2.nii.gz: does not lie on the grid of its FLAIR"),
        ("*_01_*_flair.nii.gz", add_skull, "flair.nii.gz: .* not skull-stripped"),
    ],
)
def test_an_error_names_its_file_and_cause(case, pattern, corrupt, message):
    corrupt(find_file(case, pattern))
    with pytest.raises(InputError, match=message):
        read_case(*find_cases(case))


def test_invalid_directories_and_options_are_rejected_before_any_output(case, tmp_path):
    with pytest.raises(InputError, match="contains no case directories, such as BraTSReg_001"):
        run_brats_reg(tmp_path.parent, tmp_path / "out")
    with pytest.raises(InputError, match="only the solver matches several"):
        run_brats_reg(case, tmp_path / "out", "--method", "affine", "--contrasts", "t1,t2")
    assert not (tmp_path / "out").exists()
