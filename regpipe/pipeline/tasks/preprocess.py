"""SEGMENT, PREPROCESS and TISSUE: the stages of `preprocess_sessions`, for one session."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import wraps
from pathlib import Path
from typing import get_args

import numpy as np

from regpipe.core.grid import Grid
from regpipe.core.volume import Volume
from regpipe.data.identifiers import to_bids_label
from regpipe.data.quality import QualityIssue, find_error
from regpipe.data.session import Session
from regpipe.errors import ImplausibleError
from regpipe.io.derivatives import SessionFiles, get_subject_directory
from regpipe.io.images.nifti import write_image
from regpipe.io.images.reader import read_volume
from regpipe.io.selection import join_selection
from regpipe.io.session import read_session
from regpipe.pipeline.cohort import describe_exclusion, log_subject_issues
from regpipe.pipeline.jobs import SessionJob, SessionStep
from regpipe.pipeline.redaction import redact_issues
from regpipe.pipeline.tasks.work_directory import (
    INTERMEDIATE,
    RESULTS,
    get_staged_paths,
    has_task_output,
    link_upstream_outputs,
    read_task_output,
    write_task_output,
)
from regpipe.preprocessing.segmentation.segmenters import load_segmenter
from regpipe.preprocessing.session import preprocess_sessions


@dataclass(frozen=True)
class _StepOutput:
    """A segmentation step adds its mask's source and scheme, and the affines of the contrasts that it coregistered."""

    issues: tuple[QualityIssue, ...]
    mask_source: str | None = None
    affines: dict[str, list[list[float]]] = field(default_factory=dict)
    measurements: dict[str, float] = field(default_factory=dict)
    label_scheme: str | None = None


def read_session_issues(subject: str, session: str) -> list[QualityIssue]:
    """What the steps so far found."""
    return [issue for output in _read_step_outputs(subject, session).values() for issue in output.issues]


def read_session_measurements(subject: str, session: str) -> dict[str, float]:
    outputs = _read_step_outputs(subject, session).values()
    return {name: value for output in outputs for name, value in output.measurements.items()}


def _session_task(run_step: Callable[[SessionJob], _StepOutput]) -> Callable[[SessionJob], None]:
    """Store a step's output. A session that was excluded skips the remaining steps."""

    @wraps(run_step)
    def run_task(job: SessionJob) -> None:
        with link_upstream_outputs():
            if find_error(read_session_issues(job.subject, job.session)):
                return
            try:
                output = run_step(job)
            except ImplausibleError as error:
                output = _StepOutput((describe_exclusion(error, job.session),))
            log_subject_issues(job.subject, output.issues)
            columns = {str(path): column for column, path in reversed(get_staged_paths(job).items())}
            output = replace(output, issues=redact_issues(output.issues, columns))
            write_task_output(_get_output_name(job.subject, job.session, job.step), output)

    return run_task


@_session_task
def segment_mask(job: SessionJob) -> _StepOutput:
    assert job.segmenter
    segmenters = [load_segmenter(job.segmenter, get_staged_paths(job)["model"])]
    (session,) = preprocess_sessions([_read_inputs(job)], job.options, ["coregistration"], segmenters)
    if mask := session.masks.get(job.step):
        write_image(_get_mask_path(job, job.step), session.tumor_labels or mask)
    affines = {contrast: image.grid.affine.tolist() for contrast, image in session.secondary_images.items()}
    scheme = session.label_scheme.name if session.label_scheme else None
    return _StepOutput(session.issues, session.sources.get(job.step), affines, session.measurements, scheme)


@_session_task
def normalize_session(job: SessionJob) -> _StepOutput:
    (session,) = preprocess_sessions([_read_inputs(job)], job.options, ["coregistration", "normalization"])
    _get_session_files(job).save(session)
    return _StepOutput(session.issues, measurements=session.measurements)


@_session_task
def segment_tissue(job: SessionJob) -> _StepOutput:
    (session,) = preprocess_sessions([_get_session_files(job).load()], job.options, ["tissue"])
    _get_session_files(job).save_tissue_labels(session)
    return _StepOutput(session.issues)


def _read_inputs(job: SessionJob) -> Session:
    """The job's session, with the masks and the coregistration from earlier steps."""
    paths = {column: path for column, path in get_staged_paths(job).items() if column != "model"}
    paths |= {column: join_selection(paths[column], names) for column, names in job.selections.items()}
    sources = dict.fromkeys(job.corrected_masks, "corrected")
    affines: dict[str, list[list[float]]] = {}
    scheme = job.options.label_scheme
    for step, output in _read_step_outputs(job.subject, job.session).items():
        affines, scheme = affines | output.affines, output.label_scheme or scheme
        if output.mask_source:
            paths[f"{step}_mask"], sources[step] = _get_mask_path(job, step), output.mask_source
    # The published mask is binary, so the 1 of its correction is no compartment.
    is_binary = "tumor" in job.corrected_masks and read_volume(paths["tumor_mask"]).data.max() <= 1
    session = read_session(
        paths,
        label=job.session,
        required_contrasts=job.options.contrasts,
        label_scheme=None if is_binary else scheme,
        primary_column=job.primary_column,
        prescribed_dose=job.options.prescribed_dose,
    )
    coregistered = {
        contrast: Volume(image.data, Grid(image.grid.shape, np.array(affines[contrast])))
        for contrast, image in session.secondary_images.items()
        if contrast in affines
    }
    images, sources = session.secondary_images | coregistered, session.sources | sources
    return replace(session, secondary_images=images, coregistered=frozenset(coregistered), sources=sources)


def _read_step_outputs(subject: str, session: str) -> dict[str, _StepOutput]:
    names = {step: _get_output_name(subject, session, step) for step in get_args(SessionStep)}
    return {step: read_task_output(name, _StepOutput) for step, name in names.items() if has_task_output(name)}


def _get_output_name(subject: str, session: str, step: str) -> str:
    return f"sessions/{to_bids_label(subject)}/{to_bids_label(session)}/{step}"


def _get_mask_path(job: SessionJob, kind: str) -> Path:
    return INTERMEDIATE / f"{_get_output_name(job.subject, job.session, kind)}.nii.gz"


def _get_session_files(job: SessionJob) -> SessionFiles:
    return SessionFiles(get_subject_directory(RESULTS, job.subject), job.session)
