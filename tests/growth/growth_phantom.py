"""Balls that expand in incompressible tissue, as registered scans whose fields are given in closed form."""

import numpy as np
import phantom

from regpipe.core.affine import apply_affine, build_affine
from regpipe.core.displacement import Deformation, DisplacementField
from regpipe.core.grid import RAS_AFFINE, Grid
from regpipe.core.volume import Volume
from regpipe.data.registration import RegisteredScan, Registration
from regpipe.data.session import Session
from regpipe.growth.measure import measure_growth

RADII = np.array([[46.0], [56.0], [40.0]])
TUMOR_CENTER, SECOND_CENTER, VENTRICLE_CENTER = (
    np.array([p], float).T for p in ((18, 9, 3), (-20, -14, -2), (-8, 22, 0))
)
MEAN_GRID = Grid((76, 92, 84), build_affine(1.5, (-62, -68, -56)) @ RAS_AFFINE)
IDENTITY = np.eye(4)


def build_oblique_grid(spacing, degrees=(9, -6, 12)):
    shape = tuple(int(side / abs(step)) for side, step in zip((108, 128, 102), spacing, strict=True))
    return Grid(
        shape, phantom.build_centered_affine(shape, phantom.build_rigid_affine(degrees)[:3, :3] @ np.diag(spacing))
    )


SCAN_GRID, COARSE_GRID = build_oblique_grid((-1.3, 1.2, 1.4)), build_oblique_grid((-2.5, 2.5, 2.8))


def get_ball_ml(radius):
    return 4 / 3 * np.pi * radius**3 / 1000


def make_ball(radius, center=TUMOR_CENTER):
    return lambda points: np.linalg.norm(points - center, axis=0) < radius


def select_nothing(points):
    return np.zeros(points.shape[1], bool)


def apply_identity(points):
    return points


def make_expansion(start, end, center=TUMOR_CENTER, spread_radius=None):
    """A ball expands from radius `start` to `end`, which the field spreads uniformly within `spread_radius`."""

    def deform(points):
        radius = np.maximum(np.linalg.norm(points - center, axis=0), spread_radius or start)
        return center + (points - center) * np.cbrt(1 + (end**3 - start**3) / radius**3)

    return deform


def build_scan(
    tumor,
    deform=apply_identity,
    *,
    csf=select_nothing,
    csf_intensity=0.1,
    pose=IDENTITY,
    scaling=IDENTITY,
    grid=SCAN_GRID,
    excluded=select_nothing,
    **session_fields,
):
    """Regions and `deform` are in the head's mm. `scaling` maps the mean space to the head, `pose` that to the scan."""
    points = apply_affine(np.linalg.inv(pose), grid.get_points().reshape(3, -1))
    brain = (np.linalg.norm(points / RADII, axis=0) < 1) & ~excluded(points)
    lesion = tumor(points) if tumor else select_nothing(points)
    is_csf = csf(points) & ~lesion
    image = np.where(is_csf, csf_intensity, 1 + lesion) + np.random.default_rng(0).uniform(-0.05, 0.05, len(brain))

    def to_volume(data):
        return Volume(data.reshape(grid.shape), grid)

    def transform_forward(points):
        return apply_affine(np.linalg.inv(scaling), deform(apply_affine(scaling, points.reshape(3, -1)))).reshape(
            points.shape
        )

    labels = to_volume((brain * (1 + is_csf)).astype(np.int32))
    masks = to_volume(brain | lesion), tumor and to_volume(lesion)
    field = DisplacementField.from_function(transform_forward, MEAN_GRID.with_spacing(2))
    session = Session("scan", to_volume(image.astype(np.float32)), *masks, labels, **session_fields)
    return RegisteredScan(MEAN_GRID, session, pose @ scaling, Deformation(field, inverse=None))


def measure_scans(*scans):
    return measure_growth(Registration("given", {}, 0, list(scans)))


def get_components(growth):
    return growth.expansion_ml, growth.infiltration_ml, growth.regression_ml
