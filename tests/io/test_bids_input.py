import json
import subprocess
import sys

import pytest

from regpipe.errors import InputError
from regpipe.io.dataset_description import write_dataset_description
from regpipe.io.samplesheet import find_access_error, read_cohort

PREFIX = "sub-a/ses-1/anat/sub-a_ses-1"


@pytest.fixture
def add_session(tmp_path):
    """A function that creates empty images, with a time for sessions.tsv, scans.tsv or both."""

    def create_files(subject, session, *suffixes, session_time=None, scan_time=None, subdirectory=""):
        prefix, directory = (
            f"sub-{subject}_ses-{session}",
            tmp_path / subdirectory / f"sub-{subject}" / f"ses-{session}",
        )
        (directory / "anat").mkdir(parents=True, exist_ok=True)
        for suffix in suffixes:
            (directory / "anat" / f"{prefix}_{suffix}").touch()
        if session_time:
            table = directory.parent / f"sub-{subject}_sessions.tsv"
            table.write_text(
                (table.read_text() if table.exists() else "session_id\tacq_time\n") + f"ses-{session}\t{session_time}\n"
            )
        if scan_time:
            rows = f"dwi/{prefix}_dwi.nii\t1800-01-01T00:00:00\nanat/{prefix}_{suffixes[0]}\t{scan_time}\n"
            (directory / f"{prefix}_scans.tsv").write_text("filename\tacq_time\n" + rows)

    return create_files


def test_dates_come_from_either_table_and_labels_lose_their_prefix(add_session, tmp_path):
    add_session("007", "post", "FLAIR.nii.gz", session_time="1925-06-03T23:59:59.5+02:00")
    add_session("007", "pre", "FLAIR.nii", session_time="n/a", scan_time="1925-01-15T10:00:00Z")
    add_session("b", "01", "acq-3d_FLAIR.nii.gz", "acq-3d_FLAIR.json", scan_time="1850-02-01T08:00:00")
    (tmp_path / "surgeries.csv").write_text("subject,date\nsub-007,1925-02-01\nb,1850-03-01\n")
    subjects, _ = read_cohort(tmp_path, tmp_path / "surgeries.csv")
    assert [(s.subject, s.session, str(s.date)) for subject in subjects for s in subject.records] == [
        ("007", "pre", "1925-01-15"),
        ("007", "post", "1925-06-03"),
        ("b", "01", "1850-02-01"),
    ]
    assert [str(subject.surgery_dates[0]) for subject in subjects] == ["1925-02-01", "1850-03-01"]
    assert subjects[0].records[0].paths == {"flair": tmp_path / "sub-007/ses-pre/anat/sub-007_ses-pre_FLAIR.nii"}


@pytest.mark.parametrize(
    ("suffix", "column"),
    [
        ("T1w", "t1"),
        ("ce-gadobutrol_T1w", "t1ce"),
        ("acq-mprageGd_run-1_T1w", "t1ce"),
        ("acq-preGd_T1w", "t1"),
        ("ce-none_T1w", "t1"),
        *((f"ce-{label}_T1w", "t1") for label in ("noce", "NCE", "pre", "nonContrast", "unenhanced", "0")),
        *((f"ce-{label}_T1w", "t1ce") for label in ("ce", "dotarem", "Omniscan", "yes", "post")),
        *((f"acq-{label}_T1w", "t1") for label in ("sagDark", "SPACE", "postop", "postFossa", "woContrast", "axPre")),
        *((f"acq-{label}_T1w", "t1ce") for label in ("mpragegd", "axPost", "postcontrast", "CE", "T1c", "preopGad")),
        ("label-lesion_T1w", None),
        ("part-mag_T2w", "t2"),
        ("part-phase_FLAIR", None),
        ("T2starw", None),
    ],
)
def test_contrasts_are_identified_by_file_name(add_session, tmp_path, suffix, column):
    add_session("a", "1", "FLAIR.nii", f"{suffix}.nii.gz", session_time="2020-01-01")
    assert set(read_cohort(tmp_path)[0][0].records[0].paths) == {"flair", column or "flair"}


@pytest.mark.parametrize(
    ("suffix", "sidecar_name", "sidecar", "column"),
    [
        ("T1w", f"{PREFIX}_T1w.json", {"ContrastBolusIngredient": "GADOLINIUM"}, "t1ce"),
        ("T1w", f"{PREFIX}_T1w.json", {"ContrastBolusIngredient": "NONE", "ContrastBolusAgent": "n/a"}, "t1"),
        ("T1w", f"{PREFIX}_T1w.json", {"SeriesDescription": "AX T1 +C"}, "t1ce"),
        ("T1w", f"{PREFIX}_T1w.json", {"SeriesDescription": "t1_mpr_pre", "ContrastBolusAgent": "Dotarem"}, "t1"),
        ("ce-none_T1w", f"{PREFIX}_ce-none_T1w.json", {"ContrastBolusAgent": "Dotarem"}, "t1"),
        ("acq-b_run-1_T1w", "acq-b_T1w.json", {"ContrastBolusAgent": "10 ml Gadovist"}, "t1ce"),
        ("acq-a_T1w", "acq-b_T1w.json", {"ContrastBolusAgent": "10 ml Gadovist"}, "t1"),
    ],
)
def test_t1_is_identified_by_its_own_or_an_inherited_sidecar(
    add_session, tmp_path, suffix, sidecar_name, sidecar, column
):
    add_session("a", "1", "FLAIR.nii", f"{suffix}.nii.gz", session_time="2020-01-01")
    (tmp_path / sidecar_name).write_text(json.dumps(sidecar), encoding="utf-8-sig")
    assert set(read_cohort(tmp_path)[0][0].records[0].paths) == {"flair", column}


@pytest.mark.parametrize(
    ("subdirectory", "suffix"),
    [
        ("derivatives/manual_masks", "label-L_mask"),
        ("derivatives/manual_masks", "space-orig_desc-lesion_mask"),
        ("derivatives/manual_masks", "desc-rater1_mask"),
        ("derivatives/segmentations", "desc-tumor_dseg"),
        ("derivatives/labels", "FLAIR_label-lesion_seg"),
        ("derivatives/labels", "FLAIR_lesion-manual"),
        ("", "label-lesion_roi"),
    ],
)
def test_lesion_mask_is_the_tumor_mask(add_session, tmp_path, subdirectory, suffix):
    add_session("a", "1", "FLAIR.nii", session_time="2020-01-01")
    add_session("a", "1", f"{suffix}.nii.gz", subdirectory=subdirectory)
    (tmp_path / subdirectory / f"{PREFIX}_desc-rater1_mask.json").write_text('{"Type": "Lesion"}')
    (subject,), issues = read_cohort(tmp_path)
    assert (subject.records[0].paths["tumor_mask"], issues) == (
        tmp_path / subdirectory / f"{PREFIX}_{suffix}.nii.gz",
        [],
    )


def test_unused_masks_are_reported_and_own_results_are_ignored(add_session, tmp_path):
    add_session("a", "1", "FLAIR.nii", session_time="2020-01-01")
    add_session("a", "1", "space-MNI_label-L_mask.nii", "label-GTV_mask.nii", subdirectory="derivatives/manual_masks")
    add_session("a", "1", "label-tumor_mask.nii", subdirectory="derivatives/results")
    write_dataset_description(tmp_path / "derivatives/results", ["a"], {})
    (subject,), issues = read_cohort(tmp_path)
    assert list(subject.records[0].paths) == ["flair"]
    assert "label-GTV_mask.nii is not used as a mask" in issues[0].message
    assert "label-L_mask.nii is not used as a mask: it is not in the scan's space" in issues[1].message


def test_series_that_dcm2niix_resampled_replaces_its_original(add_session, tmp_path):
    add_session("a", "1", "FLAIR.nii", "FLAIR_Eq_1.nii", "T2w_e2.nii", scan_time="2020-01-01")
    (subject,), issues = read_cohort(tmp_path)
    assert subject.records[0].paths == {"flair": tmp_path / f"{PREFIX}_FLAIR_Eq_1.nii"}
    assert "which dcm2niix resampled" in issues[0].message
    assert "T2w_e2.nii is not read as t2" in issues[1].message


def test_scans_table_orders_sessions_on_one_date(add_session, tmp_path):
    add_session("a", "post", "FLAIR.nii", session_time="2020-01-01", scan_time="2020-01-01T19:00:00")
    add_session("a", "pre", "FLAIR.nii", session_time="2020-01-01", scan_time="2020-01-01T07:00:00")
    assert [record.session for record in read_cohort(tmp_path)[0][0].records] == ["pre", "post"]


def test_dataset_without_flair_takes_its_most_common_contrast(add_session, tmp_path):
    add_session("a", "1", "T1w.nii", "ce-gd_T1w.nii", session_time="2020-01-01")
    add_session("a", "2", "ce-gd_T1w.nii", session_time="2020-06-01")
    (subject,), (issue,) = read_cohort(tmp_path)
    assert [record.primary_column for record in subject.records] == ["t1ce", "t1ce"]
    assert issue.message.endswith("has no FLAIR, so contrast-enhanced T1 is the primary contrast")


def test_annexed_file_that_was_not_fetched_is_named(add_session, tmp_path):
    add_session("a", "1", session_time="2020-01-01")
    (tmp_path / f"{PREFIX}_FLAIR.nii.gz").symlink_to("../../../.git/annex/objects/key")
    with pytest.raises(InputError, match=r"FLAIR.nii.gz': is a link to a missing file.*datalad get"):
        read_cohort(tmp_path, check_file=find_access_error)


def test_manual_masks_in_native_space_take_precedence(add_session, tmp_path):
    add_session("a", "1", "FLAIR.nii", session_time="2020-01-01")
    manual_masks = ("label-tumor_mask.nii", "label-L_mask.nii", "space-MNI_label-brain_mask.nii")
    add_session("a", "1", *manual_masks, subdirectory="derivatives/manual_masks")
    add_session("a", "1", "desc-brain_mask.nii", "desc-tumor_mask.nii", "FLAIR.nii", subdirectory="derivatives/other")
    paths = read_cohort(tmp_path)[0][0].records[0].paths
    assert {column: path.name for column, path in paths.items()} == {
        "flair": "sub-a_ses-1_FLAIR.nii",
        "tumor_mask": "sub-a_ses-1_label-tumor_mask.nii",
    }


def test_excluded_files_and_sessions_are_reported(add_session, tmp_path):
    add_session("a", "1", "FLAIR.nii", "run-1_T1w.nii", "run-2_T1w.nii", session_time="2020-01-01")
    add_session("a", "2", "T1w.nii")
    (subject,), issues = read_cohort(tmp_path)
    (record,) = subject.records
    assert list(record.paths) == ["flair"]
    assert "ses-1/anat: has 2 candidates for t1" in issues[0].message
    assert "ses-2: has no FLAIR" in issues[1].message


def test_all_errors_are_reported_together_by_file_and_row(add_session, tmp_path):
    add_session("a", "1", "FLAIR.nii", session_time="n/a")
    add_session("a", "2", "run-1_FLAIR.nii", "run-2_FLAIR.nii", session_time="2020-01-01")
    add_session("a", "2", session_time="2020-01-02")
    add_session("a", "3", "FLAIR.nii.gz", session_time="2020-01-03")
    add_session("b", "1", "FLAIR.nii", scan_time="soon")
    add_session("b", "2", "FLAIR.nii")
    with pytest.raises(InputError) as error_info:
        read_cohort(tmp_path, check_file=lambda path: "not fetched" if path.suffix == ".gz" else None)
    expected = [
        "sub-a/ses-2/anat: has 2 candidates for flair",
        "sub-a/sub-a_sessions.tsv, row 2: acq_time is n/a",
        "sub-a/sub-a_sessions.tsv, row 4: session_id 'ses-2' is a duplicate of row 3",
        "sub-a/sub-a_sessions.tsv, row 5: flair 'sub-a/ses-3/anat/sub-a_ses-3_FLAIR.nii.gz': not fetched",
        "sub-b/ses-1/sub-b_ses-1_scans.tsv, row 3: date 'soon' is neither",
        "sub-b/ses-2: has no date",
    ]
    lines = sorted(str(error_info.value).replace(f"{tmp_path}/", "").splitlines())
    assert [line[: len(prefix)] for line, prefix in zip(lines, expected, strict=True)] == expected


def test_non_bids_directory_is_rejected(tmp_path):
    with pytest.raises(InputError, match="not a BIDS dataset"):
        read_cohort(tmp_path)


def test_command_groups_a_dataset_without_opening_an_image(add_session, tmp_path):
    for month in (1, 4, 9):
        add_session("a", month, "FLAIR.nii.gz", session_time=f"1925-0{month}-01T00:00:00")
    command = [sys.executable, "-m", "regpipe", "groups", "--input", ".", "--out"]
    subprocess.run([*command, "groups.csv"], cwd=tmp_path, check=True)
    assert (tmp_path / "groups.csv").read_text().splitlines()[1] == "a+1+4+9,a,1,1925-01-01"
    assert subprocess.run([*command, "sub-a/sub-a_sessions.tsv"], cwd=tmp_path).returncode == 2
