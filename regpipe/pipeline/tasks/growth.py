"""GROWTH: register each of a subject's intervals as one group, measure its growth, and write the subject's page."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from regpipe.growth.table import build_growth_rows
from regpipe.io.maps import read_atlas
from regpipe.io.result import INTERVAL_MANIFEST, REPORT_NAME
from regpipe.io.tables import write_table
from regpipe.pipeline.cohort import log_subject_issues
from regpipe.pipeline.jobs import AlignJob, GrowthJob
from regpipe.pipeline.replacing import add_atlas
from regpipe.pipeline.result import ACROSS_SURGERY_NOTE, measure_registration, write_result
from regpipe.pipeline.tasks.aligned_subject import AlignedSubject
from regpipe.pipeline.tasks.batch import BatchWriter
from regpipe.pipeline.tasks.columns import COHORT_GROWTH_COLUMNS
from regpipe.pipeline.tasks.outputs import BatchOutput, GrowthOutput
from regpipe.pipeline.tasks.study import save_subject_study
from regpipe.pipeline.tasks.work_directory import (
    detach_outputs,
    get_staged_paths,
    link_upstream_outputs,
    write_task_output,
)
from regpipe.registration.method import load_method
from regpipe.report.subject import write_subject_page


@link_upstream_outputs()
def measure_subject_growth(job: GrowthJob) -> None:
    subject, method, sections, rows = AlignedSubject(job), load_method(job.options), [], []
    atlas = read_atlas(get_staged_paths(job)["atlas"]) if job.files else None
    tables: defaultdict[str, list[list[str]]] = defaultdict(list)
    batch = BatchWriter(job, subject.directory, BatchOutput(method.name))
    for interval in subject.state.build_grouping().intervals:
        registration = subject.register_sessions(interval.sessions, method)
        registration = add_atlas(registration, atlas) if atlas else registration
        section, path = measure_registration(registration, with_growth=not job.is_review), f"intervals/{interval.name}"
        sections.append(replace(section, directory=None if job.is_review else path))
        log_subject_issues(job.subject, section.growth_issues)
        if not job.is_review:
            write_result(registration, subject.directory / path, section, manifest_name=INTERVAL_MANIFEST)
            if any(group.name == interval.name for group in job.groups):
                batch.add_group(interval.name, registration, section.metrics)
            rows += [[job.subject, interval.name, *row] for row in build_growth_rows(registration, section.growths)]
            for name, table in section.tables.items():
                tables[name] += [[job.subject, interval.name, *row] for row in table]

    if not job.is_review:
        write_table(subject.directory / "growth.csv", COHORT_GROWTH_COLUMNS, rows)
        save_subject_study(tables, sections)
        if job.groups:
            detach_outputs("batch", batch.save_summary())
    page, notes = subject.directory / REPORT_NAME, list(_format_notes(subject.state))
    first_date, parent_pages = subject.state.history.records[0].date, [("Cohort", f"../{REPORT_NAME}")]
    write_subject_page(page, job.subject, sections, parent_pages=parent_pages, notes=notes, first_date=first_date)
    write_task_output("growth", GrowthOutput(job.subject, rows))


def _format_notes(aligned: AlignJob) -> Iterator[str]:
    if aligned.rules.across_surgery:
        yield ACROSS_SURGERY_NOTE
    yield from (str(issue) for issue in aligned.history.issues if issue.severity == "warning")
    for record, reason in aligned.build_grouping().excluded.items():
        yield f"Excluded {record.session}: {reason}"
