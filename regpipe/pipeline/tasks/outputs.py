"""What tasks pass to later tasks."""

from dataclasses import dataclass, field
from typing import Any

from regpipe.data.quality import Failure, QualityIssue
from regpipe.pipeline.jobs import AlignJob
from regpipe.report.provenance import RunProvenance


@dataclass(frozen=True)
class GrowthOutput:
    """A subject's `rows` of growth.csv."""

    subject: str
    rows: list[list[str]]


@dataclass(frozen=True)
class BatchOutput:
    """By group: the provenance of each `finished` registration, and the error message of each that `failed`.

    `training_subject` is the batch's subject if the method was trained on it. Its metrics are then not collected.
    """

    method: str
    finished: dict[str, dict[str, Any]] = field(default_factory=dict)
    failed: dict[str, str] = field(default_factory=dict)
    training_subject: str | None = None


@dataclass(frozen=True)
class CohortOutput:
    """What the cohort's page shows. `pages` are the paths of those below it. `has_scores`: metrics.csv has a row."""

    subjects: list[AlignJob]
    pages: list[str]
    failures: list[Failure]
    provenance: RunProvenance
    issues: list[QualityIssue]
    has_scores: bool
