"""Giving registered scans other masks, maps or dates. Their transforms stay as they are."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from regpipe.core.resampling import resample_volume
from regpipe.core.threads import parallel_map
from regpipe.core.volume import Volume
from regpipe.data.contrasts import PRIMARY_CONTRAST
from regpipe.data.label_schemes import parse_label_scheme
from regpipe.data.options import Options
from regpipe.data.quality import QualityIssue
from regpipe.data.registration import RegisteredScan, Registration
from regpipe.data.session import Session
from regpipe.errors import ImplausibleError, InputError
from regpipe.io.images.nifti import to_nifti
from regpipe.io.session import read_session
from regpipe.io.tumor_labels import add_tumor_labels
from regpipe.pipeline.input_lists import parse_ordered_dates
from regpipe.preprocessing.quality.coverage import check_tumor_coverage
from regpipe.preprocessing.quality.series import CheckedSeries
from regpipe.preprocessing.quality.tumor_mask import TUMOR_MASK_CHECKS, check_tumor_masks

_MAX_UNMASKED_ML = 10


def replace_inputs[R: Registration](registration: R, inputs: Sequence[dict[str, Any]], options: Options) -> R:
    """`inputs` are each scan's new files and date, by samplesheet column.

    `options.label_scheme` applies to new and kept tumor masks. Without it, a new label map has the old one's scheme.
    """
    sessions = [scan.session for scan in registration.scans]
    kept = [old for old, new in zip(sessions, inputs, strict=True) if old.tumor_mask and "tumor_mask" not in new]
    if options.label_scheme and kept and not any(session.tumor_labels for session in sessions):
        raise InputError("--label-scheme: the result's tumor masks are binary; give the label maps with --tumor-masks")

    has_schemes = any(session.label_scheme for session in sessions)

    def replace_session(index: int) -> RegisteredScan:
        session, new = sessions[index], inputs[index]
        # Among masks with a scheme, one without labels is a binary correction, whose 1 is no compartment.
        is_binary = has_schemes and not session.tumor_labels and "tumor_mask" not in new
        settings = replace(options, label_scheme=None) if is_binary else options
        return registration.scans[index].with_session(_replace_session(session, new, settings))

    scans = parallel_map(replace_session, range(len(sessions)))
    replaced_indices = [index for index, new in enumerate(inputs) if "tumor_mask" in new]
    if replaced_indices and all(issue.check != "anatomy" for issue in registration.issues):
        scans = _check_masks(scans, replaced_indices if options.screening else ())
    if any("date" in new for new in inputs):
        parse_ordered_dates([scan.session.date and str(scan.session.date) for scan in scans])  # with the kept ones
    names = list(map(registration.get_session_name, range(len(scans))))
    issues = [issue for issue in registration.issues if issue.session not in names]
    if all("tumor_mask" in new for old, new in zip(sessions, inputs, strict=True) if old.tumor_mask):
        issues = [issue for issue in issues if issue.check != "restored_masks"]
    issues += (replace(issue, session=n) for scan, n in zip(scans, names, strict=True) for issue in scan.session.issues)
    return replace(registration, scans=scans, issues=tuple(issues))


def add_atlas[R: Registration](registration: R, atlas: Volume) -> R:
    """Transform an atlas from ICBM space to the first scan, by its affine."""
    first, *others = registration.scans
    if not registration.is_in_icbm:
        issue = QualityIssue("atlas", "the atlas is not used, as the scans could not be aligned with ICBM space")
        return replace(registration, issues=(*registration.issues, issue))
    session = replace(first.session, atlas=Volume(atlas.data, atlas.grid.transform(first.affine)))
    return replace(registration, scans=[first.with_session(session), *others])


def _check_masks(scans: Sequence[RegisteredScan], screened_indices: Sequence[int]) -> list[RegisteredScan]:
    """Repeat the checks between all tumor masks. A misplaced mask is an error at `screened_indices`, else a warning."""
    series = CheckedSeries([_remove_issues(scan.session, TUMOR_MASK_CHECKS) for scan in scans], screening=False)
    affines = [scan.session.calibration_affine @ scan.affine for scan in scans]
    check_tumor_masks(series, [scan.session.calibrated for scan in scans], affines)
    lines = [
        f"{session.paths.get('tumor_mask', session.name)}: {issue.message}"
        for session in map(series.sessions.__getitem__, screened_indices)
        for issue in session.issues
        if issue.check == "tumor_mask"
    ]
    if lines:
        hint = "If you have verified the masks, give --no-screening (screening=False in Python)"
        raise ImplausibleError("\n".join([*lines, hint]))
    return [scan.with_session(session) for scan, session in zip(scans, series.sessions, strict=True)]


def _remove_issues(session: Session, checks: Sequence[str]) -> Session:
    return replace(session, issues=tuple(issue for issue in session.issues if issue.check not in checks))


def _replace_session(session: Session, inputs: Mapping[str, Any], options: Options) -> Session:
    files = {column: source for column, source in inputs.items() if column != "date"}
    if options.label_scheme or "tumor_mask" in files:
        session = _remove_issues(session, ("coverage", "label_scheme", "ambiguous_labels"))
    new = _read_files(session, files, options) if files else session
    if options.label_scheme and "tumor_mask" not in files and (labels := session.tumor_labels or session.tumor_mask):
        new = add_tumor_labels(new, labels, parse_label_scheme(options.label_scheme), f"tumor mask of {session.name}")
    if options.label_scheme or "tumor_mask" in files:
        new = check_tumor_coverage(new)
    if "tumor_mask" in files:
        new = _check_unmasked_tumor(session, new)
    return replace(new, date=inputs["date"]) if "date" in inputs else new


def _read_files(session: Session, files: Mapping[str, Any], options: Options) -> Session:
    """`read_session` validates `files` against the session's image and brain mask, as at registration."""
    grid = session.image.grid
    assert session.brain_mask
    own = {
        PRIMARY_CONTRAST: session.paths.get(session.primary_column) or to_nifti(session.image.data, grid),
        "brain_mask": to_nifti(session.brain_mask.data, grid),
    }
    read_files = partial(
        read_session, own | dict(files), name=session.name, label=session.label, prescribed_dose=options.prescribed_dose
    )
    new = read_files(label_scheme=options.label_scheme)
    if new.tumor_labels and session.label_scheme and not options.label_scheme:  # a binary mask has no compartments
        new = read_files(label_scheme=session.label_scheme.name)
    assert new.brain_mask
    lesion = new.lesion_mask if "tumor_mask" in files else session.lesion_mask
    changes: dict[str, Any] = {
        "brain_mask": Volume(new.brain_mask.data | lesion.data if lesion else new.brain_mask.data, grid),
        "paths": session.paths | {column: path for column, path in new.paths.items() if column in files},
        "sources": session.sources | {kind: "corrected" for kind in ("brain", "tumor") if f"{kind}_mask" in files},
        "issues": tuple(dict.fromkeys((*session.issues, *new.issues))),
        **new.maps,
    }
    if "tumor_mask" in files:
        volumes = {name: getattr(new, name) for name in ("tumor_mask", "tumor_labels", "cavity_mask")}
        changes |= {name: volume and Volume(volume.data, grid) for name, volume in volumes.items()}
        changes["label_scheme"] = new.label_scheme
    return replace(session, **changes)


def _check_unmasked_tumor(old: Session, new: Session) -> Session:
    """The registration matched what the old mask left out, which biases it if that is much of the tumor."""
    if not (old.tumor_mask and (lesion := new.lesion_mask)):
        return new
    masked = resample_volume(old.normalized.tumor_mask, lesion.grid)
    if (unmasked_ml := np.count_nonzero(lesion.data & ~masked.data) * lesion.grid.voxel_ml) <= _MAX_UNMASKED_ML:
        return new
    message = f"{unmasked_ml:.0f} ml of the new tumor mask was matched as normal tissue; consider registering again"
    return new.add_issue("unmasked_tumor", message)
