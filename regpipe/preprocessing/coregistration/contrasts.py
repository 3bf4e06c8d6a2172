"""Rigid coregistration of a session's secondary contrasts to its primary image."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from regpipe.core.affine import apply_affine
from regpipe.core.threads import limit_threads, parallel_map
from regpipe.core.volume import Volume
from regpipe.data.contrasts import CONTRASTS
from regpipe.data.session import Session
from regpipe.errors import ImplausibleError
from regpipe.preprocessing.coregistration.search import ContrastPyramid, register_contrasts

_MIN_PEAK = 0.03
_NEGLIGIBLE_VOXELS = 0.3
_MAX_COREGISTERED_MM = 3


@limit_threads(None)  # for scipy's own BLAS
def coregister_contrasts(session: Session, required_contrasts: Collection[str] = CONTRASTS) -> Session:
    """Transform each secondary image's grid onto the primary image. No voxel is resampled, and no mask is needed.

    A contrast whose registration fails is dropped with a quality issue, unless it is in `required_contrasts`.

    Raises:
        ImplausibleError: If the registration of a required contrast fails.
    """
    pending = [contrast for contrast in session.secondary_images if contrast not in session.coregistered]
    if not pending:
        return session
    try:
        primary = ContrastPyramid.from_volume(session.image, session.primary_column)
    except ImplausibleError as error:
        outcomes: list[Volume | str] = [str(error)] * len(pending)
    else:
        outcomes = parallel_map(lambda contrast: _coregister_image(session, contrast, primary), pending)

    images = dict(session.secondary_images)
    for contrast, outcome in zip(pending, outcomes, strict=True):
        if isinstance(outcome, Volume):
            images[contrast] = outcome
        elif contrast in required_contrasts:
            raise ImplausibleError(f"{session.name}: {outcome}")
        else:
            del images[contrast]
            session = session.add_issue("contrast", f"{contrast} is not used: {outcome}")
    return replace(session, secondary_images=images, coregistered=frozenset(images))


def _coregister_image(session: Session, contrast: str, primary: ContrastPyramid) -> Volume | str:
    """Return the image on its transformed grid, or the cause of the failure."""
    image = session.secondary_images[contrast]
    try:
        to_primary, peak = register_contrasts(ContrastPyramid.from_volume(image, contrast), primary)
    except ImplausibleError as error:
        return str(error)
    if peak < _MIN_PEAK:
        return (
            f"{contrast} to {session.primary_column} registration failed: mutual information peak {peak:.3f} is below "
            f"{_MIN_PEAK}; both must show the same head"
        )
    points = primary.sample_points()[0][:3]
    if _is_header_sufficient(image, session.image, apply_affine(to_primary, points) - points):
        return image
    return Volume(image.data, image.grid.transform(to_primary))


def _is_header_sufficient(image: Volume, primary_image: Volume, displacements: np.ndarray) -> bool:
    """Whether the (3, n) estimated displacements, in mm, are too small to override the header.

    Images that were skull-stripped with one mask are coregistered already, which is kept unless it is clearly wrong.
    """
    if np.linalg.norm(primary_image.grid.inverse[:3, :3] @ displacements, axis=0).mean() < _NEGLIGIBLE_VOXELS:
        return True
    if (
        not image.grid.matches(primary_image.grid)
        or np.linalg.norm(displacements, axis=0).mean() > _MAX_COREGISTERED_MM
    ):
        return False
    mask, primary_mask = image.data != 0, primary_image.data != 0
    differing_count = np.count_nonzero(mask != primary_mask)
    return bool(primary_mask.mean() < 0.8 and differing_count < 0.005 * np.count_nonzero(primary_mask))
