"""`regpipe.load`: a saved result, as `regpipe.register` returned it."""

import math
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from regpipe.core.affine import apply_affine, build_anchored_affine, find_nearest_rotation
from regpipe.core.displacement import Deformation, DisplacementField
from regpipe.core.grid import Grid
from regpipe.core.resampling import warp_volume
from regpipe.core.threads import limit_threads, parallel_map
from regpipe.core.volume import Volume
from regpipe.data.contrasts import PRIMARY_CONTRAST
from regpipe.data.quality import QualityIssue
from regpipe.data.registration import RegisteredScan
from regpipe.data.session import Session
from regpipe.errors import InputError
from regpipe.io.dates import parse_dates
from regpipe.io.derivatives import SessionFiles
from regpipe.io.images.reader import read_image, read_volume
from regpipe.io.result import GROUP_FILE_NAMES, SavedResult, SavedScan, read_result, read_saved_field
from regpipe.io.result_sessions import read_stored_session, restore_checks
from regpipe.io.tables import stream_rows
from regpipe.pipeline.result import Result

_RESULT_KEYS = ("format", "method", "regpipe", "space", "visits", "across_surgery", "issues", "growth_checks", "scans")
"""With `GROUP_FILE_NAMES`, the keys of a manifest that are not the method's provenance."""
_FIT_STRIDES = np.full(3, 4)


def load(directory: str | os.PathLike[str], *, threads: int | None = None) -> Result:
    """Load a result that `Result.save`, `regpipe register` or `regpipe run` wrote. Its input images must still exist.

    Args:
        directory: The result's directory, or its manifest.
        threads: None means every core that the process may use.

    Raises:
        InputError: Names the file that is missing or damaged.
    """
    saved = read_result(directory)
    with limit_threads(threads):
        try:
            return _load_result(saved)
        except (KeyError, TypeError) as error:
            raise InputError(f"{saved.manifest_path}: is damaged, or is not a registration's manifest") from error


def _load_result(saved: SavedResult) -> Result:
    manifest, grid = saved.manifest, saved.read_mean_grid()
    issues = [QualityIssue(**issue) for issue in manifest.get("issues", ())]
    issues = [issue for issue in issues if issue.check not in manifest.get("growth_checks", ())]
    fields = [(read_saved_field(scan.to_mean), read_saved_field(scan.from_mean)) for scan in saved.scans]
    if all("affine" in scan.visit for scan in saved.scans):
        affines = [np.array(scan.visit["affine"]) for scan in saved.scans]
    else:
        affines = _fit_affines([to_mean for to_mean, _ in fields], _read_mask(saved.scans[0].paths["warped_brain"]))

    def load_scan(scan: SavedScan) -> RegisteredScan:
        (to_mean, from_mean), affine = fields[scan.number - 1], affines[scan.number - 1]
        name, date = scan.session or f"scan {scan.number}", scan.visit["date"]
        session = restore_checks(_load_session(scan, from_mean), scan.visit)
        session = replace(
            session,
            template_affine=affine if saved.in_icbm else None,
            sources=scan.visit["sources"],
            label=scan.session,
            date=parse_dates([date])[0] if date else None,
            issues=tuple(replace(issue, session=scan.session) for issue in issues if issue.session == name),
        )
        unmatched = _read_mask(scan.paths["unmatched"]) if "unmatched" in scan.paths else None
        return _build_scan(grid, session, affine, to_mean, from_mean, unmatched)

    across_surgery = manifest.get("across_surgery", False)
    if "affine" not in saved.scans[0].visit and not saved.scans[0].session:
        has_masks = sum(bool(scan.warped_tumor) for scan in saved.scans) > 1
        across_surgery = has_masks and "metrics" in manifest and "growth" not in manifest
        message = (
            "regpipe 0.1.0 stored this result without its masks, so they are resampled from the mean space, and "
            "volumes are approximate; give the original masks for exact ones"
        )
        issues.append(QualityIssue("restored_masks", message))
    return Result(
        manifest["method"],
        {key: value for key, value in manifest.items() if key not in (*_RESULT_KEYS, "mean_grid", *GROUP_FILE_NAMES)},
        _read_seconds(saved),
        parallel_map(load_scan, saved.scans),
        tuple(issues),
        across_surgery=across_surgery,
    )


def _load_session(scan: SavedScan, from_mean: DisplacementField) -> Session:
    """A result of `run` shares the session files in its subject's directory. One of 0.1.0 has only warped masks."""
    if "brain_mask" not in scan.paths and scan.session:
        for directory in scan.to_mean.parents[2:4]:  # above intervals/GROUP/ or groups/GROUP/METHOD/
            if (files := SessionFiles(directory, scan.session)).exists():
                return files.load()
        raise InputError(f"{scan.image}: no such session; a result of `regpipe run` needs its subject's directory")
    if not scan.image.exists():
        raise InputError(f"{scan.image}: no such file; the result needs its scan {scan.number} at this relative path")
    paths = {} if scan.has_image_copy else {PRIMARY_CONTRAST: scan.image}
    session = Session(str(scan.image), image := read_image(scan.image), paths=paths)
    if "brain_mask" in scan.paths:
        if paths and not read_volume(scan.paths["brain_mask"]).grid.matches(image.grid):
            raise InputError(f"{scan.image}: its grid has changed since it was registered")
        return read_stored_session(session, scan.paths, scan.visit)
    brain = warp_volume(_read_mask(scan.paths["warped_brain"]), from_mean, image.grid)
    tumor = warp_volume(_read_mask(scan.warped_tumor), from_mean, image.grid) if scan.warped_tumor else None
    return replace(session, brain_mask=brain.with_data(brain.data | tumor.data) if tumor else brain, tumor_mask=tumor)


def _build_scan(
    grid: Grid,
    session: Session,
    affine: np.ndarray,
    to_mean: DisplacementField,
    from_mean: DisplacementField,
    unmatched: Volume | None,
) -> RegisteredScan:
    """Separate the deformation from the stored fields, which include `affine`."""
    forward = DisplacementField.from_function(lambda p: apply_affine(np.linalg.inv(affine), to_mean(p)), to_mean.grid)
    inverse = DisplacementField.from_function(lambda p: from_mean(apply_affine(affine, p)), to_mean.grid)
    deformation = Deformation(forward, inverse, unmatched and warp_volume(unmatched, inverse, grid))
    scan = RegisteredScan(grid, session, affine, deformation)
    vars(scan).update(nonlinear_field=forward, to_mean=to_mean, from_mean=from_mean, unmatched=unmatched)
    return scan


def _fit_affines(fields: Sequence[DisplacementField], brain: Volume) -> list[np.ndarray]:
    """The scans' affines, which 0.1.0 did not store. They differ only rigidly, and the deformations average to 0."""
    lattice = brain.subsample(_FIT_STRIDES)
    points = apply_affine(lattice.grid.affine, np.nonzero(lattice.data))
    positions = [field(points) for field in fields]
    centers = [position.mean(axis=1) for position in positions]
    offsets = [position - center[:, None] for position, center in zip(positions, centers, strict=True)]
    rotations = [find_nearest_rotation(offset @ offsets[0].T) for offset in offsets]
    mean_offsets = np.mean([rotation.T @ offset for rotation, offset in zip(rotations, offsets, strict=True)], axis=0)
    linear = np.linalg.lstsq((points - points.mean(axis=1, keepdims=True)).T, mean_offsets.T)[0].T
    return [
        build_anchored_affine(rotation @ linear, points.mean(axis=1), center)
        for rotation, center in zip(rotations, centers, strict=True)
    ]


def _read_seconds(saved: SavedResult) -> float:
    """The method's run time is only in metrics.csv, so that manifests are reproducible. NaN without that file."""
    path = saved.manifest_path.with_name(GROUP_FILE_NAMES["metrics"])
    rows = stream_rows(path, ("metric", "value")) if "metrics" in saved.manifest and path.exists() else ()
    return next((float(value) for _, (metric, value) in rows if metric == "seconds" and value), math.nan)


def _read_mask(path: Path) -> Volume:
    volume = read_volume(path)
    return volume.with_data(volume.data != 0)
