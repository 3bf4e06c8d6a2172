"""The public longitudinal glioma collections, as they are downloaded."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class Layout:
    """Where a collection keeps its files and its times. Templates may contain {subject} and {session}.

    A column's name matches in any case and spacing, and * stands for any text.

    Attributes:
        subject_glob: Matches the identifiers of the subjects.
        session_pattern: A regular expression for those of the sessions. Its groups `week` and `order`, if any, give the
            session's time and its position within that week.
        prefix: The template of the relative path with which every image of a session starts.
        images: What follows `prefix`, without the extension, by samplesheet column.
        tumor_masks: The label scheme of each kind of tumor mask, by its path's template. The preferred one is first.
        table_glob: Matches the name of the clinical table.
        key_column, key: The column that selects a session's rows in that table, and the template of its value.
        baseline: The session on day 0, if the table counts days from one.
        day_columns: The column with each other session's day number.
        surgery_columns: The columns with the days of surgeries, each with the sign that makes it a day number.
        rating_columns: A column of sessions, and the one that rates them Pre-Op or Post-Op.
        first_surgery_day: Applies to a subject for whom the table gives no first surgery.
    """

    name: str
    subject_glob: str
    session_pattern: str
    prefix: str
    images: Mapping[str, str]
    tumor_masks: Mapping[str, str]
    table_glob: str | None = None
    key_column: str = ""
    key: str = "{subject}"
    baseline: str | None = None
    day_columns: Mapping[str, str] = field(default_factory=dict)
    surgery_columns: Mapping[str, int] = field(default_factory=dict)
    rating_columns: tuple[str, str] | None = None
    first_surgery_day: float | None = None


ORDER_STEP_DAYS = 0.1
"""Separates sessions of one week, whose order is published but not their days."""

SURGERY_OFFSET_DAYS = ORDER_STEP_DAYS / 2
"""Separates a surgery from the pre- or post-operative session that is all that dates it."""

_PLAIN_NAMES = {"flair": "flair", "t1": "t1", "t1ce": "t1ce", "t2": "t2"}
_BRATS_NAMES = {"flair": "t2f", "t1": "t1n", "t1ce": "t1c", "t2": "t2w"}

LAYOUTS = (
    Layout(
        name="LUMIERE",
        subject_glob="Patient-[0-9]*",
        session_pattern=r"week-(?P<week>\d+)(-(?P<order>\d))?",
        prefix="{subject}/{session}/",
        images={
            "flair": "FLAIR",
            "t1": "T1",
            "t1ce": "CT1",
            "t2": "T2",
            "brain_mask": "DeepBraTumIA-segmentation/native/skull_strip/flair_brain_mask",
        },
        tumor_masks={
            "{subject}/{session}/HD-GLIO-AUTO-segmentation/native/segmentation_FLAIR_origspace": "hd-glio",
            "{subject}/{session}/DeepBraTumIA-segmentation/native/segmentation/flair_seg_mask": "deepbratumia",
        },
        table_glob="LUMIERE-ExpertRating*.csv",
        key_column="Patient",
        rating_columns=("Date", "Rating (*"),
        first_surgery_day=ORDER_STEP_DAYS + SURGERY_OFFSET_DAYS,  # between week-000-1 and week-000-2
    ),
    Layout(
        name="UCSF-ALPTDG",
        subject_glob="[0-9]" * 6,
        session_pattern=r"time\d",
        prefix="{subject}/{subject}_{session}_",
        images=_PLAIN_NAMES,
        tumor_masks={"{subject}/{subject}_{session}_seg": "brats2024"},
        table_glob="UCSF_PostopGlioma*.xlsx",
        key_column="SubjectID",
        baseline="time1",
        day_columns={"time2": "Days from 1st scan to 2nd scan"},
        # Despite their names, the last two also hold the scan's date minus the surgery's.
        surgery_columns={
            "Days from 1st surgery/DX to 1st scan": -1,
            "Days from 1st scan to 2nd SX": -1,
            "Days from 1st scan to 3rd SX": -1,
        },
    ),
    Layout(
        name="MU-Glioma-Post",
        subject_glob="PatientID_[0-9]*",
        session_pattern=r"Timepoint_\d+",
        prefix="{subject}/{session}/{subject}_{session}_",
        images={contrast: f"brain_{name}" for contrast, name in _BRATS_NAMES.items()},
        tumor_masks={"{subject}/{session}/{subject}_{session}_tumorMask": "brats2024"},
        table_glob="MU-Glioma-Post_ClinicalData*.xlsx",
        key_column="Patient_ID",
        day_columns={f"Timepoint_{n}": f"Number of Days from Diagnosis to * MRI (Timepoint_{n})" for n in range(1, 7)},
        surgery_columns={"Number of days from Diagnosis to First surgery or procedure": 1},
    ),
    Layout(
        name="BraTS-GLI",
        subject_glob="BraTS-GLI-" + "[0-9]" * 5,
        session_pattern=r"\d{3}",
        prefix="{subject}-{session}/{subject}-{session}-",
        images=_BRATS_NAMES,
        tumor_masks={"{subject}-{session}/{subject}-{session}-seg": "brats2024"},
    ),
    Layout(
        name="RHUH-GBM",
        subject_glob="RHUH-[0-9]*",
        session_pattern=r"\d",
        prefix="{subject}/{session}/{subject}_{session}_",
        images=_PLAIN_NAMES,
        tumor_masks={"{subject}/{session}/{subject}_{session}_segmentations": "brats2023"},
        table_glob="clinical_data_TCIA_RHUH-GBM*.csv",
        key_column="Patient ID",
        baseline="0",
        surgery_columns={"Days from earliest imaging to surgery": 1},
        first_surgery_day=SURGERY_OFFSET_DAYS,
    ),
    Layout(
        name="UPENN-GBM",
        subject_glob="UPENN-GBM-" + "[0-9]" * 5,
        session_pattern=r"\d\d",
        prefix="images_structural/{subject}_{session}/{subject}_{session}_",
        images={"flair": "FLAIR", "t1": "T1", "t1ce": "T1GD", "t2": "T2"},
        tumor_masks={
            "images_segm/{subject}_{session}_segm": "brats2021",
            "automated_segm/{subject}_{session}_automated_approx_segm": "brats2021",
        },
        table_glob="UPENN-GBM_clinical_info*.csv",
        key_column="ID",
        key="{subject}_{session}",
        baseline="11",
        day_columns={"21": "Time_since_baseline_preop"},
        first_surgery_day=SURGERY_OFFSET_DAYS,
    ),
)
