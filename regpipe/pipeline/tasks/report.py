"""REPORT: the comparison of the methods, and the cohort's page."""

import csv
from collections import defaultdict
from pathlib import Path, PurePosixPath

from regpipe.comparison.compare import write_comparison
from regpipe.io.derivatives import get_subject_directory
from regpipe.io.images.reader import read_image
from regpipe.io.result import REPORT_NAME
from regpipe.pipeline.jobs import Job
from regpipe.pipeline.tasks.outputs import CohortOutput
from regpipe.pipeline.tasks.work_directory import RESULTS, link_upstream_outputs, read_task_output
from regpipe.report.cohort import CohortReport, write_cohort_page
from regpipe.report.cohort_maps import MAP_NAMES

_DOWNLOAD_PATTERNS = ("*.csv", "study/*", "comparison/*")


@link_upstream_outputs()
def write_cohort_report(job: Job) -> None:
    output = read_task_output("cohort", CohortOutput)
    comparison = write_comparison([RESULTS], RESULTS / "comparison") if output.has_scores else None
    pages, group_pages = _index_pages(output)
    downloads = (path for pattern in _DOWNLOAD_PATTERNS for path in sorted(RESULTS.glob(pattern)))
    report = CohortReport(
        [state.history for state in output.subjects],
        output.provenance,
        excluded=dict(item for state in output.subjects for item in state.build_grouping().excluded.items()),
        growth_rows=[] if output.provenance.preprocess_only else _read_rows(RESULTS / "growth.csv"),
        pages=pages,
        failures=output.failures,
        comparison=comparison,
        input_issues=output.issues,
        group_pages=group_pages,
        maps={name: read_image(path) for name in MAP_NAMES if (path := RESULTS / f"study/{name}.nii.gz").exists()},
        downloads=[path.relative_to(RESULTS).as_posix() for path in downloads if not path.name.startswith(".")],
    )
    write_cohort_page(RESULTS / REPORT_NAME, report)


def _index_pages(output: CohortOutput) -> tuple[dict[str, str], dict[str, dict[str, str]]]:
    """The `pages` and `group_pages` of `CohortReport`."""
    subjects = {get_subject_directory(Path(), state.subject).name: state.subject for state in output.subjects}
    pages, group_pages = {}, defaultdict[str, dict[str, str]](dict)
    for page in output.pages:
        match PurePosixPath(page).parent.parts:
            case [directory]:
                pages[subjects[directory]] = page
            case [directory, "groups", group, method]:
                group_pages[subjects[directory]][f"{group}, {method}"] = page
    return pages, dict(group_pages)


def _read_rows(path: Path) -> list[dict[str, str]]:
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))
