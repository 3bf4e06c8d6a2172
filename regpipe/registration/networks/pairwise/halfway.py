"""Converting a pairwise displacement to deformations from the midpoint space."""

from regpipe.core.displacement import Deformation, DisplacementField
from regpipe.core.grid import Grid
from regpipe.core.inversion import invert_field


def split_displacement(to_moving: DisplacementField, grid: Grid) -> list[Deformation]:
    """Return the moving and the fixed scan's deformations on `grid`. `to_moving` maps fixed to moving points.

    Each point of the mean space is the midpoint of its two scans' points, so the displacements sum to zero.
    Their composition equals `to_moving`, even where that folds.
    """
    from_fixed = DisplacementField(DisplacementField.from_function(to_moving, grid).vectors / 2, grid)
    to_fixed = invert_field(from_fixed)
    to_moving_half = DisplacementField(-to_fixed.vectors, grid)
    return [Deformation(to_moving_half, invert_field(to_moving_half)), Deformation(to_fixed, from_fixed)]
