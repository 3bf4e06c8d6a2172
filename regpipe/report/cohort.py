"""The cohort's page."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from regpipe.comparison.compare import Comparison
from regpipe.core.volume import Volume
from regpipe.data.cohort import SessionRecord, Subject
from regpipe.data.quality import Failure, QualityIssue
from regpipe.report import cohort_maps
from regpipe.report.cohort_charts import build_cohort_charts
from regpipe.report.cohort_table import FIGURE_HEADINGS, STATUSES, SubjectRow, group_intervals
from regpipe.report.methods import describe_methods
from regpipe.report.page import encode_data_url, write_page
from regpipe.report.provenance import RunProvenance
from regpipe.report.references import format_bibtex, format_reference
from regpipe.report.tables import Row


@dataclass(frozen=True)
class CohortReport:
    """The contents of the page. Paths are POSIX paths relative to it, and not URL-encoded.

    Attributes:
        excluded: As in `Grouping.excluded`.
        growth_rows: Those of the cohort's growth.csv.
        pages: By subject identifier, the path of the subject's page.
        input_issues: What reading the samplesheet found.
        group_pages: By subject identifier, the path of each group's page, by its name.
        maps: In ICBM space, by one of `cohort_maps.MAP_NAMES`.
        downloads: The paths of the cohort's tables, images and figures.
    """

    subjects: Sequence[Subject]
    provenance: RunProvenance
    excluded: Mapping[SessionRecord, str] = field(default_factory=dict)
    growth_rows: Sequence[Row] = ()
    pages: Mapping[str, str] = field(default_factory=dict)
    failures: Sequence[Failure] = ()
    comparison: Comparison | None = None
    input_issues: Sequence[QualityIssue] = ()
    group_pages: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    maps: Mapping[str, Volume] = field(default_factory=dict)
    downloads: Sequence[str] = ()


def write_cohort_page(path: Path, report: CohortReport) -> None:
    rows, (paragraph, reference_keys) = _build_subject_rows(report), describe_methods(report.provenance)
    figure_paths = report.comparison.figures if report.comparison else []
    write_page(
        path,
        "cohort",
        ["cohort.js"],
        report=report,
        rows=rows,
        statuses=STATUSES,
        figure_headings=FIGURE_HEADINGS,
        failure_groups=_group_failures(report.failures),
        anchors={subject.identifier: f"subject{number}" for number, subject in enumerate(report.subjects, 1)},
        charts=build_cohort_charts(rows),
        maps=cohort_maps.build_map_figures(report.maps),
        map_rows=list(cohort_maps.SLICE_POSITIONS_MM),
        map_column_count=cohort_maps.COLUMN_COUNT,
        figures={png.stem: encode_data_url(png.read_bytes(), "image/png") for png in figure_paths},
        paragraph=paragraph,
        references=list(map(format_reference, reference_keys)),
        bibtex="\n".join(map(format_bibtex, reference_keys)),
    )


def _build_subject_rows(report: CohortReport) -> list[SubjectRow]:
    intervals, failures = group_intervals(report.growth_rows), defaultdict(list)
    for failure in report.failures:
        failures[failure.subject].append(failure)
    needs_growth = bool(report.growth_rows)
    return [
        SubjectRow(subject, report.pages.get(name), intervals[name], failures[name], report.excluded, needs_growth)
        for subject in report.subjects
        for name in [subject.identifier]
    ]


def _is_session_failure(failure: Failure) -> bool:
    return bool(failure.session) and not (failure.group or failure.method)


def _group_failures(failures: Sequence[Failure]) -> list[list[Failure]]:
    """By method and reason, the most frequent first. Session failures precede the group failures that they cause."""
    groups = defaultdict(list)
    for failure in failures:
        groups[failure.method, failure.reason, _is_session_failure(failure)].append(failure)
    return sorted(groups.values(), key=lambda group: (not _is_session_failure(group[0]), -len(group)))
