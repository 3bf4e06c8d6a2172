"""Each public collection's layout, on empty files."""

import csv

import openpyxl
import pytest
from cli_helpers import invoke_cli

from regpipe.data.grouping.groups import build_groups
from regpipe.data.grouping.rules import GroupingRules
from regpipe.errors import InputError
from regpipe.io.samplesheet import read_cohort, write_derived_tables

HD_GLIO = "HD-GLIO-AUTO-segmentation/native/segmentation_FLAIR_origspace"
DEEPBRATUMIA = "DeepBraTumIA-segmentation/native/segmentation/flair_seg_mask"


def create_images(directory, *stems):
    for stem in stems:
        (path := directory / f"{stem}.nii.gz").parent.mkdir(parents=True, exist_ok=True)
        path.touch()


def write_workbook(path, *rows):
    workbook = openpyxl.Workbook()
    for name in rows[0]:  # a data dictionary precedes the data
        workbook.active.append([name, "Its meaning"])
    worksheet = workbook.create_sheet()
    for row in rows:
        worksheet.append(row)
    workbook.save(path)


def read_days(root):
    """By subject, the days of its sessions and of its surgeries."""
    return {
        s.identifier: ({r.session: r.date.number for r in s.records}, [date.number for date in s.surgery_dates])
        for s in read_cohort(root)[0]
    }


def list_group_sessions(root, rules):
    return [group.sessions for group in build_groups(read_cohort(root)[0], rules).groups]


@pytest.fixture
def lumiere(tmp_path):
    ratings = {
        "000-1": "Pre-Op",
        "000-2": "Post-Op",
        "014": "SD",
        "030": "PD",
        "031": "Post-Op/PD ",
        "045": "",
        "060": "PD",
    }
    for week in ratings.keys() - {"031"}:
        create_images(tmp_path / f"download/Imaging/Patient-007/week-{week}", "FLAIR", "CT1", DEEPBRATUMIA)
    create_images(tmp_path / "download/Imaging/Patient-007", f"week-014/{HD_GLIO}", "week-070/T1")
    header = 'Patient,Date,"Rating (according to RANO, PD: Progressive disease)",Rating rationale (L: Lesion)\n'
    rows = "".join(f"Patient-007,week-{week},{rating},\n" for week, rating in ratings.items())
    (tmp_path / "download/LUMIERE-ExpertRating-v202211.csv").write_text(header + rows)
    return tmp_path / "download"


@pytest.mark.parametrize("subdirectory", ["", "Imaging", ".."])
def test_lumiere_is_split_at_its_rated_surgeries(lumiere, subdirectory):
    root = lumiere / subdirectory
    assert list_group_sessions(root, GroupingRules("all")) == [["week-014", "week-030"], ["week-045", "week-060"]]
    assert list_group_sessions(root, GroupingRules.for_surgery_pairs())[0] == ["week-000-1", "week-000-2"]


def test_subject_gets_one_kind_of_tumor_mask(lumiere):
    (subject,), (issue,) = read_cohort(lumiere)
    assert {(record.label_scheme, record.paths["tumor_mask"].name) for record in subject.records} == {
        ("deepbratumia", "flair_seg_mask.nii.gz")
    }
    assert subject.records[2].paths["t1ce"] == lumiere / "Imaging/Patient-007/week-014/CT1.nii.gz"
    assert issue.message.endswith("Patient-007, session week-070, has no FLAIR, and is excluded")


def test_lumiere_without_ratings_keeps_its_first_surgery(lumiere):
    next(lumiere.glob("*.csv")).unlink()
    assert list_group_sessions(lumiere, GroupingRules("all")) == [["week-014", "week-030", "week-045", "week-060"]]
    assert "later surgeries are unknown" in read_cohort(lumiere)[1][0].message


def test_ucsf_has_fractional_days_and_ignores_an_implausible_surgery(tmp_path):
    for subject in (100001, 100002):
        names = [f"time{n}_{name}" for n in (1, 2) for name in ("flair", "t1", "t1ce-t1", "seg")]
        create_images(tmp_path / str(subject), *(f"{subject}_{name}" for name in (*names, "flair_subtraction")))
    header = ["Days from 1st surgery/DX  to 1st scan", "Days from 1st scan to 2nd scan", "Days from 1st scan to 2nd SX"]
    rows = [["SubjectID", *header], [100001, 400.2, 84.9375, None], [100002, 41745.4, 1.125, -0.5]]
    write_workbook(tmp_path / "UCSF_PostopGlioma_Table S1.xlsx", *rows)
    assert read_days(tmp_path) == {
        "100001": ({"time1": 0, "time2": 84.94}, [-400.2]),
        "100002": ({"time1": 0, "time2": 1.12}, [0.5]),
    }
    (subject, _), (issue,) = read_cohort(tmp_path)
    assert (set(subject.records[0].paths), subject.records[0].label_scheme) == (
        {"flair", "t1", "tumor_mask"},
        "brats2024",
    )
    assert "'41745.4' in row 3 is not a plausible number of days" in issue.message


def test_mu_excludes_sessions_without_a_distinct_date(tmp_path):
    root, days = tmp_path / "MU-Glioma-Post", {1: 40, 2: None, 4: 200, 5: 200, 6: 300}
    create_images(root, *(f"PatientID_0003/Timepoint_{n}/PatientID_0003_Timepoint_{n}_brain_t2f" for n in days))
    with pytest.raises(InputError, match=r"lacks MU-Glioma-Post_ClinicalData\*.xlsx, which has the sessions' dates"):
        read_cohort(root)
    header = [f"Number of Days from Diagnosis to {n}th MRI (Timepoint_{n}) " for n in days]
    header = ["Patient_ID", *header, "Number of days from Diagnosis to First surgery or procedure "]
    write_workbook(
        tmp_path / "MU-Glioma-Post_ClinicalData-July2025.xlsx", header, ["PatientID_0003", *days.values(), -3]
    )
    assert read_days(root) == {"PatientID_0003": ({"Timepoint_1": 40, "Timepoint_6": 300}, [-3])}
    assert [issue.message.split(", ")[2] for issue in read_cohort(root)[1]] == [
        "has no date in the clinical table",
        *["has the same date as another session"] * 2,
    ]


def test_upenn_has_a_surgery_between_its_sessions(tmp_path):
    first, later = "UPENN-GBM-00001_11", "UPENN-GBM-00001_21"
    images = (
        f"images_structural/{name}/{name}_{contrast}" for name in (first, later) for contrast in ("FLAIR", "T1GD")
    )
    masks = (f"images_segm/{first}_segm", f"automated_segm/{first}_automated_approx_segm")
    create_images(tmp_path / "NIfTI-files", *images, *masks)
    (tmp_path / "UPENN-GBM_clinical_info_v2.1.csv").write_text(
        f"ID,Time_since_baseline_preop\n{first},0\n{later},212\n"
    )
    assert list_group_sessions(tmp_path, GroupingRules("all")) == []
    invoke_cli("groups", "--input", tmp_path, "--across_surgery", "--out", tmp_path / "groups.csv")
    assert [row["date"] for row in csv.DictReader((tmp_path / "groups.csv").open())] == ["0", "212"]
    record = read_cohort(tmp_path)[0][0].records[0]
    assert (record.paths["tumor_mask"].parent.name, record.label_scheme) == ("images_segm", "brats2021")
    next(tmp_path.glob("*clinical*")).write_text(f'ID,Time_since_baseline_preop\n{later},"1,212"\n')
    with pytest.raises(InputError, match=r"row 2: Time_since_baseline_preop '1,212' could be a fraction or thousands"):
        read_cohort(tmp_path)


@pytest.mark.parametrize(
    ("name", "template", "endings"),
    [
        ("BraTS-GLI", "training_data/BraTS-GLI-00005-10{0}/BraTS-GLI-00005-10{0}-{1}", ("t2f", "seg")),
        ("RHUH-GBM", "RHUH-0001/{0}/RHUH-0001_{0}_{1}", ("flair", "segmentations")),
    ],
)
def test_collection_without_dates_is_rejected_until_its_samplesheet_is_filled_in(tmp_path, name, template, endings):
    root, output_directory = tmp_path / "download", tmp_path / "results"
    create_images(root, *(template.format(index, ending) for index in range(3) for ending in endings))
    with pytest.raises(InputError, match=f"no dates .* date column of {name}_samplesheet.csv"):
        read_cohort(root)
    samplesheet, surgeries = write_derived_tables(root, output_directory, output_directory)
    header, *rows = csv.reader(samplesheet.open())
    assert [row[2] for row in rows[1:]] == ["", ""]
    lines = [header, *([*row[:2], str(100 * index), *row[3:]] for index, row in enumerate(rows))]
    samplesheet.write_text("".join(",".join(line) + "\n" for line in lines))
    write_derived_tables(root, output_directory, output_directory)  # keeps the edit
    (subject,), _ = read_cohort(samplesheet, surgeries)
    assert [record.date.number for record in subject.records if record.paths["tumor_mask"].exists()] == [0, 100, 200]


def test_derived_tables_give_the_same_cohort_without_an_absolute_path(lumiere, tmp_path):
    invoke_cli("groups", "--input", lumiere, "--out", tmp_path / "out/groups.csv")
    tables = tmp_path / "out/LUMIERE_samplesheet.csv", tmp_path / "out/LUMIERE_surgeries.csv"
    assert str(tmp_path) not in tables[0].read_text()
    (expected,), (subject,) = read_cohort(lumiere)[0], read_cohort(*tables)[0]
    assert subject == expected
    for record, other in zip(subject.records, expected.records, strict=True):
        assert {column: path.resolve() for column, path in record.paths.items()} == other.paths
        assert record.label_scheme == other.label_scheme


def test_directory_with_two_collections_is_rejected(tmp_path):
    create_images(tmp_path, "a/RHUH-0001/0/RHUH-0001_0_flair", "b/Patient-001/week-001/FLAIR")
    with pytest.raises(InputError, match="has LUMIERE and RHUH-GBM; give the directory of one"):
        read_cohort(tmp_path)
