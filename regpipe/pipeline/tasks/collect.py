"""COLLECT: the cohort's tables of metrics, growth, final groups and failures."""

import csv
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import astuple, replace
from itertools import islice, product, starmap
from pathlib import Path

from regpipe.data.cohort import BUILT_IN_SOURCE
from regpipe.data.grouping.groups import build_groups
from regpipe.data.quality import FAILURE_COLUMNS, Failure, QualityIssue
from regpipe.io.dataset_description import write_versions
from regpipe.io.groups import write_grouping
from regpipe.io.result import REPORT_NAME
from regpipe.io.tables import write_table
from regpipe.pipeline.jobs import AlignJob, CollectJob, TaskFailure
from regpipe.pipeline.planning.plan import Plan
from regpipe.pipeline.quality_table import write_quality_table
from regpipe.pipeline.redaction import redact_paths
from regpipe.pipeline.tasks.columns import COHORT_GROWTH_COLUMNS, COHORT_METRIC_COLUMNS
from regpipe.pipeline.tasks.outputs import BatchOutput, CohortOutput, GrowthOutput
from regpipe.pipeline.tasks.provenance import build_run_provenance
from regpipe.pipeline.tasks.study import write_cohort_study
from regpipe.pipeline.tasks.work_directory import (
    RESULTS,
    list_upstream_results,
    read_upstream_outputs,
    write_task_output,
)

_MAX_REASON_LENGTH = 1000


def collect_results(job: CollectJob) -> None:
    ((plan, _),) = read_upstream_outputs("plan", Plan)
    states = {subject.job.subject: subject.job for subject in plan.subjects}
    states |= {aligned.subject: aligned for aligned, _ in read_upstream_outputs("subjects", AlignJob)}
    subjects = [_add_task_failures(state, job.failures) for state in states.values()]
    growths = [growth for growth, _ in read_upstream_outputs("growth", GrowthOutput)]
    batches = list(read_upstream_outputs("batch", BatchOutput))

    reasons: dict[tuple[str, str], str | None] = {
        (group.name, task.method): _describe_task_failure(task) for task in job.failures for group in task.groups
    }
    for batch, _ in batches:
        reasons |= {(group, batch.method): None for group in batch.finished}
        reasons |= {(group, batch.method): _format_reason(error, {}) for group, error in batch.failed.items()}
    failures = [
        Failure(task.subject, task.session, "", task.method, _describe_task_failure(task))
        for task in job.failures
        if not task.groups
    ]
    failures += _list_missing_results(plan, subjects, reasons)

    write_grouping(RESULTS / "groups.csv", build_groups([subject.history for subject in subjects], subjects[0].rules))
    write_quality_table(RESULTS / "quality.csv", subjects)
    write_table(RESULTS / "failed.csv", FAILURE_COLUMNS, map(astuple, failures))
    if not plan.growth.is_review:
        metrics = (row for _, directory in batches for row in _stream_rows(directory / "metrics.csv"))
        write_table(RESULTS / "metrics.csv", COHORT_METRIC_COLUMNS, metrics)
        write_table(RESULTS / "growth.csv", COHORT_GROWTH_COLUMNS, (row for growth in growths for row in growth.rows))
        write_cohort_study()

    if unscored := sorted({(batch.training_subject, batch.method) for batch, _ in batches if batch.training_subject}):
        write_table(RESULTS / "training_subjects.csv", ("subject", "method"), unscored)

    run = build_run_provenance(plan, subjects, [batch for batch, _ in batches], growths, job.failures)
    sources = {source for subject in subjects for session in subject.sources.values() for source in session.values()}
    tools = {source for source in sources if not source.startswith(("supplied", "corrected", BUILT_IN_SOURCE))}
    tools |= {str(provenance["tool"]) for provenance in run.methods.values() if "tool" in provenance}
    write_versions(RESULTS / "pipeline_info/versions.yml", job.versions | {"tools": sorted(tools)})

    pages = list_upstream_results(f"sub-*/{REPORT_NAME}") + list_upstream_results(f"sub-*/groups/*/*/{REPORT_NAME}")
    issues = [*starmap(_describe_unscored, run.unscored_counts.items()), *plan.issues]
    has_scores = any(batch.finished and not batch.training_subject for batch, _ in batches)
    write_task_output("cohort", CohortOutput(subjects, pages, failures, run, issues, has_scores))


def _describe_unscored(method: str, subject_count: int) -> QualityIssue:
    message = f"{method} is not scored on {subject_count:,} of the subjects, as it was trained or validated on them"
    return QualityIssue("training_subject", f"{message}; training_subjects.csv lists them")


def _describe_task_failure(task: TaskFailure) -> str:
    return f"{task.step}: {_format_reason(task.error, task.path_names) or f'ended with status {task.status}'}"


def _format_reason(error: str, path_names: Mapping[str, str]) -> str:
    """One line of bounded length, without paths. Of a traceback, only the exception is kept."""
    lines = redact_paths(error, path_names).strip().splitlines()
    return " ".join(lines[-1:] if "Traceback (most recent call last):" in lines else lines)[:_MAX_REASON_LENGTH]


def _add_task_failures(state: AlignJob, failures: Sequence[TaskFailure]) -> AlignJob:
    """Exclude each session whose task failed, with that task's message. Tissue labels are optional."""
    errors = [
        QualityIssue("preprocessing", _describe_task_failure(task), "error", task.session)
        for task in failures
        if task.subject == state.subject and task.session and task.step != "TISSUE"
    ]
    history = replace(state.history, issues=[*errors, *state.history.issues])
    fields = {"sources": state.sources, "measurements": state.measurements}
    return AlignJob.from_subject(history, state.rules, state.options, **fields) if errors else state


def _list_missing_results(
    plan: Plan, subjects: Sequence[AlignJob], reasons: Mapping[tuple[str, str], str | None]
) -> Iterator[Failure]:
    """The registrations without a result, and the subjects that lost all their groups.

    `reasons` are by group and method: why it failed, or None if it finished.
    """
    methods = [method.job.method for method in plan.methods]
    for subject, subject_plan in zip(subjects, plan.subjects, strict=True):
        if subject_plan.split and not subject.groups:
            yield Failure(subject.subject, "", "", "", "no group is left; groups_left_out.csv says why")
        for group, method in product(subject.groups if subject_plan.split == "test" else (), methods):
            if reason := reasons.get((group.name, method), "an earlier step failed"):
                yield Failure(subject.subject, "", group.name, method, reason)


def _stream_rows(path: Path) -> Iterator[list[str]]:
    """The rows below the header, one at a time, as a cohort's metrics can have millions."""
    with path.open(encoding="utf-8", newline="") as file:
        yield from islice(csv.reader(file), 1, None)
