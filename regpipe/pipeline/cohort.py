"""The steps on a cohort's subjects that `regpipe run` and `regpipe train` share."""

from collections.abc import Sequence
from pathlib import Path

from regpipe.data.fingerprints import compute_image_fingerprint
from regpipe.data.quality import QualityIssue, find_error, log_issues
from regpipe.data.session import Session
from regpipe.errors import ImplausibleError
from regpipe.io.derivatives import save_alignment
from regpipe.pipeline.jobs import AlignJob
from regpipe.preprocessing.alignment import align_sessions


def describe_exclusion(error: ImplausibleError, session: str) -> QualityIssue:
    """The issue that excludes a session whose reading or preprocessing raised `error`."""
    return QualityIssue("plausibility", str(error), "error", session)


def log_subject_issues(subject: str, issues: Sequence[QualityIssue]) -> None:
    for issue in issues:
        log_issues([issue], f"{subject}, {issue.session}" if issue.session else subject)


def align_subject(
    job: AlignJob, sessions: Sequence[Session], issues: Sequence[QualityIssue], subject_directory: Path
) -> AlignJob:
    """Align and save the preprocessed `sessions`. Returns `job` regrouped, with `issues` and the new ones."""
    sessions, alignment = align_sessions(sessions, job.options)
    aligned = [session for session in sessions if not find_error(session.issues)]
    if alignment:
        save_alignment(subject_directory, alignment, aligned)

    new_issues = [*(alignment.issues if alignment else ()), *(issue for s in sessions for issue in s.issues)]
    log_subject_issues(job.subject, [issue for issue in new_issues if issue not in issues])
    sources = {str(session.label): session.sources for session in aligned}
    return AlignJob.from_subject(
        job.history.add_issues([*issues, *new_issues]),
        job.rules,
        job.options,
        sources=sources,
        fingerprints=[compute_image_fingerprint(session.image) for session in aligned],
        measurements=job.measurements | {str(session.label): session.measurements for session in sessions},
        spacing_factors={str(session.label): session.spacing_factors for session in aligned},
    )
