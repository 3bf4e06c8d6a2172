"""Running a method on linearly aligned sessions."""

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from regpipe.core.affine import apply_affine
from regpipe.core.displacement import Deformation
from regpipe.data.alignment import LinearAlignment
from regpipe.data.contrasts import CONTRASTS
from regpipe.data.fingerprints import check_training_overlap, compute_image_fingerprint
from regpipe.data.quality import QualityIssue
from regpipe.data.registration import RegisteredScan, Registration
from regpipe.data.session import Session
from regpipe.errors import InputError
from regpipe.registration.method import Method
from regpipe.registration.stack import SharedWork, align_by_headers, build_image_stack

_MAX_HEADER_DISTANCE_MM = 15
_MIN_NEAR_FOLDING_ML = 0.5


def register_group(
    sessions: Sequence[Session], alignment: LinearAlignment, method: Method, shared: SharedWork | None = None
) -> Registration:
    """Estimate each session's deformation. The result has the quality issues of the sessions and the alignment."""
    method.check_group_size(len(sessions))
    contrasts = select_contrasts(sessions, method)
    if not method.uses_alignment:
        sessions, alignment = list(_check_header_distances(sessions, alignment)), align_by_headers(alignment)
        shared = None  # a session's affine now depends on its group
    stack = build_image_stack(sessions, alignment, contrasts, method.required_contrasts, shared)

    start = time.perf_counter()
    deformations = method.run(stack)
    seconds = time.perf_counter() - start

    scans = list(map(partial(RegisteredScan, alignment.grid), sessions, alignment.affines, deformations))
    session_issues = (
        replace(issue, session=issue.session or f"scan {number}")
        for number, session in enumerate(sessions, 1)
        for issue in session.issues
    )
    fingerprints = (compute_image_fingerprint(session.image) for session in sessions)
    training_issues = check_training_overlap(method.training_fingerprints, fingerprints)
    detected = {session.primary_column: session.detected_contrast for session in sessions}
    provenance = method.provenance | {"contrasts": [detected.get(name) or name for name in contrasts]}
    issues = (*training_issues, *alignment.issues, *session_issues, *_check_folding(deformations))
    return Registration(method.name, provenance, seconds, scans, issues)


def select_contrasts(sessions: Sequence[Session], method: Method) -> list[str]:
    """The contrasts that `method` compares: for the solver, the requested ones that two sessions have.

    Raises:
        InputError: If a session lacks a contrast that the method requires, or has none of those selected.
    """
    for session in sessions:
        if missing := [name for name in method.required_contrasts if name not in session.images]:
            raise InputError(
                f"{session.name}: has no {missing[0]}, but these {method.name} weights were trained on "
                f"{', '.join(method.required_contrasts)}"
            )
    if not method.runs_solver:
        return list(method.required_contrasts or [sessions[0].primary_column])
    requested = method.requested_contrasts or CONTRASTS
    contrasts = [name for name in requested if sum(name in session.images for session in sessions) > 1]
    for session in sessions:
        if session.images.keys().isdisjoint(contrasts):
            raise InputError(f"{session.name}: shares none of {', '.join(requested)} with another session")
    return contrasts


def _check_folding(deformations: Sequence[Deformation]) -> Iterator[QualityIssue]:
    if (volume_ml := deformations[0].near_folding_ml) >= _MIN_NEAR_FOLDING_ML:
        yield QualityIssue(
            "near_folding",
            f"The deformation was weakened in {volume_ml:.1f} ml, where it would compress tissue to under a tenth, as "
            "where a ventricle closes; errors of several mm may remain there",
        )


def _check_header_distances(sessions: Sequence[Session], alignment: LinearAlignment) -> Iterator[Session]:
    center = alignment.grid.get_corners().mean(axis=1)
    positions = [apply_affine(affine, center) for affine in alignment.affines]
    for session, position in zip(sessions, positions, strict=True):
        distance = math.dist(position, positions[0])
        message = (
            f"its header puts it {distance:.0f} mm from the first scan, and weights that were trained with "
            "--no-affine trust the headers, so the result is likely to be wrong"
        )
        yield session.add_issue("header_distance", message) if distance > _MAX_HEADER_DISTANCE_MM else session
