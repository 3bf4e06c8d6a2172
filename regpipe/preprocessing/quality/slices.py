"""Whether a session's slices are thin enough to measure displacements of a few mm."""

from regpipe.data.session import Session

_MAX_SPACING_MM = 7  # at 8 mm, the displaced volume is off by a third
_MAX_LEFT_RIGHT_SPACING_MM = 3.5  # at 4 mm, an unchanged midline appears to shift by 1.5 mm


def check_slice_spacing(session: Session) -> Session:
    """Add a warning that names the figures which the slices cannot support."""
    grid = session.image.grid
    session = session.add_measurements(slice_spacing_mm=(spacing_mm := grid.spacing.max()))
    if spacing_mm > _MAX_SPACING_MM + 0.01:
        return session.add_issue("thick_slices", f"its slices are {spacing_mm:.1f} mm apart, too far to measure shifts")
    if abs(grid.affine[0, :3]).max() > _MAX_LEFT_RIGHT_SPACING_MM:
        message = f"its sagittal slices are {spacing_mm:.1f} mm apart, too far to measure a midline shift"
        return session.add_issue("sagittal_slices", message)
    return session
