"""`regpipe.register`: from one subject's files to a result, in one process."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import fields, replace
from typing import Any

from regpipe.core.progress import report_progress
from regpipe.core.threads import limit_threads, parallel_map
from regpipe.data.alignment import LinearAlignment
from regpipe.data.contrasts import PRIMARY_CONTRAST, SECONDARY_CONTRASTS
from regpipe.data.grouping.rules import MAX_SESSIONS
from regpipe.data.methods import DEFAULT_METHOD
from regpipe.data.options import Options
from regpipe.data.quality import QualityIssue, log_issues
from regpipe.data.session import Session
from regpipe.errors import ImplausibleError, InputError
from regpipe.io.images.reader import ImageSource
from regpipe.io.maps import read_atlas
from regpipe.io.session import read_session
from regpipe.pipeline.input_lists import DateList, ImageList, check_name_order, convert_to_list, split_by_scan
from regpipe.pipeline.replacing import add_atlas
from regpipe.pipeline.result import Result
from regpipe.preprocessing.alignment import align_sessions
from regpipe.preprocessing.quality.series import SCREENING_CHECKS
from regpipe.preprocessing.session import check_requirements, preprocess_sessions
from regpipe.registration.group import register_group, select_contrasts
from regpipe.registration.method import Method, load_method

type AnyPath = str | os.PathLike[str]


def register(
    scans: Sequence[ImageSource],
    *,
    brain_masks: ImageList = None,
    tumor_masks: ImageList = None,
    t1: ImageList = None,
    t1ce: ImageList = None,
    t2: ImageList = None,
    labels: ImageList = None,
    landmarks: Sequence[AnyPath | None] | None = None,
    dates: DateList = None,
    atlas: "ImageSource | None" = None,
    regions: ImageList = None,
    dose: ImageList = None,
    target: ImageList = None,
    method: str = DEFAULT_METHOD,
    weights: AnyPath | None = None,
    **options: Any,
) -> Result:
    """Register one subject's scans to their mean. Nothing is written until `Result.save`.

    Every list has one item per scan, which is None for a session that lacks it. A path such as
    "plan.dcm::GTV" selects a structure of a mask.

    Args:
        scans: Two or more paths or nibabel images of one contrast, in date order, raw or prepared, on any grids.
        brain_masks: On any grid. Estimated where None.
        tumor_masks: On any grid. Their voxels are excluded from the similarity measure.
        t1, t1ce, t2: Secondary contrasts, which are coregistered to their scan.
        labels: Label maps, for Dice.
        landmarks: Tables of Landmark, X, Y, Z in LPS mm, or Slicer point lists, for the landmark error.
        dates: Calendar dates or day numbers, for growth rates.
        atlas: A label map in ICBM space, for volumes per region. It implies `space="icbm"`.
        regions, dose, target: A label map, a radiotherapy dose and a target's mask, each in the space of its scan. A
            single item belongs to the first scan.
        method: A key of `regpipe.data.methods.METHODS`.
        weights: A network's checkpoint. groupnet has a shipped one.
        options: The other fields of `regpipe.data.options.Options`, such as `label_scheme`, `tissue` or `threads`.

    Raises:
        InputError: Names the file or option, and the cause.
    """
    if unknown := options.keys() - {field.name for field in fields(Options) if field.name != "methods"}:
        raise TypeError(f"register() got an unexpected keyword argument {min(unknown)!r}")
    settings = Options.from_values(options | {"methods": [method], "weights": [weights] if weights else None})
    with limit_threads(settings.threads):
        loaded = load_method(settings)
        check_requirements(settings)
        loaded.check_group_size(len(scans := convert_to_list(scans)))
        if dates is None:
            check_name_order(scans)
        masks = {"brain_mask": brain_masks, "tumor_mask": tumor_masks, "labels": labels, "landmarks": landmarks}
        maps = {"regions": regions, "dose": dose, "target": target}
        sessions = _read_sessions(scans, settings, date=dates, t1=t1, t1ce=t1ce, t2=t2, **masks, **maps)
        if atlas_labels := None if atlas is None else read_atlas(atlas):
            settings = replace(settings, space="icbm")
        contrast_issues = tuple(_check_contrasts(sessions, loaded, settings))

        required = replace(settings, contrasts=settings.contrasts or loaded.required_contrasts)
        sessions, alignment = prepare_series(sessions, required)
        registration = register_group(sessions, alignment, loaded)
        registration = add_atlas(registration, atlas_labels) if atlas_labels else registration
        result = replace(Result(**vars(registration)), issues=(*contrast_issues, *registration.issues))
    log_issues(issue for issue in result.issues if not issue.session)
    for scan in result.scans:
        log_issues(scan.session.issues, scan.session.name)
    return result


def prepare_series(sessions: Sequence[Session], options: Options) -> tuple[list[Session], LinearAlignment]:
    """Preprocess and align sessions of which none may be excluded.

    Raises:
        ImplausibleError: Names each session that failed a check.
    """
    sessions, alignment = align_sessions(preprocess_sessions(sessions, options), options)
    errors = [(session, issue) for session in sessions for issue in session.issues if issue.severity == "error"]
    if errors:
        # A check that is named after a column, as "tumor_mask" is, concerns that column's file.
        lines = [f"{session.paths.get(issue.check, session.name)}: {issue.message}" for session, issue in errors]
        if any(issue.check in SCREENING_CHECKS for _, issue in errors):
            lines.append("If you have verified the scans, give --no-screening (screening=False in Python)")
        raise ImplausibleError("\n".join(lines))
    assert alignment
    return sessions, alignment


def _check_contrasts(sessions: Sequence[Session], method: Method, options: Options) -> Iterator[QualityIssue]:
    """Reject missing contrasts before any work, and yield a warning for each that is given but has no effect."""
    counts = {name: sum(name in session.images for session in sessions) for name in SECONDARY_CONTRASTS}
    if rare := [name for name in options.contrasts if counts.get(name, 2) < 2 and not method.required_contrasts]:
        raise InputError(f"contrasts: fewer than two sessions have a {rare[0]}")
    matched = select_contrasts(sessions, method)
    if options.contrasts or options.models or options.tumor_model or options.tissue != "none":
        return
    cause = "only one session has it" if method.runs_solver else f"method {method.name!r} does not run the solver"
    for name in SECONDARY_CONTRASTS:
        if counts[name] and name not in matched:
            yield QualityIssue("contrast", f"{name} is not matched, as {cause}")


def _read_sessions(scans: Sequence[ImageSource], options: Options, **lists: Any) -> list[Session]:
    """`lists` are by samplesheet column."""
    if not 2 <= len(scans) <= MAX_SESSIONS:
        raise InputError(f"2 to {MAX_SESSIONS} scans are needed, not {len(scans)}")
    inputs = split_by_scan(len(scans), **lists)

    def read_files(index: int) -> Session:
        files = {PRIMARY_CONTRAST: scans[index]} | inputs[index]
        date, scheme, dose = inputs[index].get("date"), options.label_scheme, options.prescribed_dose
        files.pop("date", None)
        return read_session(files, name=f"scan {index + 1}", date=date, label_scheme=scheme, prescribed_dose=dose)

    report_progress("Reading")
    return parallel_map(read_files, range(len(scans)))
