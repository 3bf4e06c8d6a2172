import numpy as np
from phantom import build_rigid_affine

from regpipe.core.affine import apply_affine
from regpipe.core.displacement import Deformation, DisplacementField
from regpipe.core.grid import Grid
from regpipe.core.volume import Volume
from regpipe.data.registration import RegisteredScan
from regpipe.data.session import Session


def test_fields_compose_the_affine_with_the_deformation_also_outside_their_grids():
    grid = Grid((10, 12, 14), build_rigid_affine((5, -8, 12), (-9, -11, -13)) @ np.diag([2, 2.5, 3, 1]))
    affine, translation = build_rigid_affine((20, -10, 30), (40, -25, 10)), build_rigid_affine(shift=(1, -2, 3))
    fields = (DisplacementField.from_affine(matrix, grid) for matrix in (translation, np.linalg.inv(translation)))
    session = Session("scan", Volume(np.ones(grid.shape, "f4"), Grid(grid.shape, affine @ grid.affine)))
    scan = RegisteredScan(grid, session, affine, Deformation(*fields))

    points = np.array([[0.0, 0, 0], [150, 20, -10], [-30, -200, 90]]).T
    expected = apply_affine(affine @ translation, points)
    np.testing.assert_allclose(scan.to_mean(points), expected, atol=0.01)
    np.testing.assert_allclose(scan.from_mean(expected), points, atol=0.01)
