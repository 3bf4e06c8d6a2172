"""ALIGN: check a subject's sessions against each other, align those that pass, and regroup them."""

from dataclasses import replace

from regpipe.data.identifiers import to_bids_label
from regpipe.data.quality import QualityIssue, find_error
from regpipe.io.derivatives import SessionFiles, get_subject_directory
from regpipe.io.tables import write_table
from regpipe.pipeline.cohort import align_subject
from regpipe.pipeline.jobs import AlignJob
from regpipe.pipeline.tasks.preprocess import read_session_issues, read_session_measurements
from regpipe.pipeline.tasks.work_directory import RESULTS, link_upstream_outputs, write_task_output


@link_upstream_outputs()
def align_and_regroup(job: AlignJob) -> None:
    directory, sessions, issues = get_subject_directory(RESULTS, job.subject), [], []
    labels = [record.session for record in job.build_grouping().records]
    job = replace(job, measurements={label: read_session_measurements(job.subject, label) for label in labels})
    for label in labels:
        issues += (session_issues := read_session_issues(job.subject, label))
        if find_error(session_issues):
            continue
        if (files := SessionFiles(directory, label)).exists():
            sessions.append(replace(files.load(), issues=tuple(session_issues), measurements=job.measurements[label]))
        else:
            issues.append(QualityIssue("preprocessing", "it could not be preprocessed; see failed.csv", "error", label))

    aligned = align_subject(job, sessions, issues, directory)
    rows = ((f"ses-{to_bids_label(r.session)}", r.session, r.date) for r in aligned.build_grouping().records)
    write_table(directory / f"{directory.name}_sessions.tsv", ("session_id", "session", "date"), rows)
    write_task_output(f"subjects/{job.label}", aligned)
