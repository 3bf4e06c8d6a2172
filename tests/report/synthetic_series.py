"""Registered series with closed-form geometry, so that a page's expected contents are known."""

from base64 import b64decode
from dataclasses import replace
from io import BytesIO

import numpy as np
from phantom import build_centered_affine, build_rigid_affine
from PIL import Image
from scipy import ndimage

from regpipe.core.displacement import Deformation, DisplacementField
from regpipe.core.grid import Grid
from regpipe.core.volume import Volume
from regpipe.data.cohort import Date
from regpipe.data.registration import RegisteredScan, Registration
from regpipe.data.session import Session
from regpipe.growth.study.tables import measure_study
from regpipe.growth.table import GROWTH_COLUMNS
from regpipe.report.section import Section
from regpipe.report.viewer import build_viewer_data, compute_voxel_limit

MARKER = np.array([14.0, 18.0, 10.0])  # right, anterior and superior
RADII = np.array([36.0, 42.0, 32.0])
SHAPE = (35, 37, 36)


def build_oblique_grid(order=(2, 1, 0), signs=(1, 1, 1)):
    axes = build_rigid_affine((9, -6, 12))[:3, :3] @ (np.eye(3)[:, order] * signs * [3.0, 2.8, 3.1])
    return Grid(SHAPE, build_centered_affine(SHAPE, axes))


GRID = build_oblique_grid()


def build_ellipsoid(grid, center, radii):
    offsets = (np.moveaxis(grid.get_points(), 0, -1) - center) / radii
    return Volume(np.linalg.norm(offsets, axis=-1) < 1, grid)


def build_scan(tumor_mm=8.0, center=MARKER, scale=1.0, has_mask=True, grid=GRID, affine=None, **session_fields):
    """A head with a bright sphere, scaled by `scale` relative to the mean space, then transformed by `affine`."""
    affine = np.eye(4) if affine is None else affine
    brain, tumor = build_ellipsoid(grid, 0, scale * RADII), build_ellipsoid(grid, scale * center, scale * tumor_mm)
    intensities = ((100 + 5 * np.sin(grid.get_points()[0] / 4)) * brain.data + 120 * tumor.data).astype("f4")
    image, brain, tumor = (Volume(data, grid.transform(affine)) for data in (intensities, brain.data, tumor.data))
    name = session_fields.pop("name", "scan.nii")
    session = Session(name, image, brain, tumor if has_mask else None, **session_fields)
    fields = (DisplacementField.from_function(lambda p, s=s: s * p, grid.with_spacing(8)) for s in (scale, 1 / scale))
    return RegisteredScan(grid, session, affine, Deformation(*fields))


def build_section(scans, metrics=(), issues=()):
    study = measure_study(registration := Registration("solver", {}, 1.0, scans, issues))
    return Section(registration, study.growths, list(metrics), study.tables, study.issues)


def build_growing_scans():
    """Sessions 2 and 3 are scaled by 5% and 10%, and the tumor also infiltrates."""
    return [build_scan(8 + 2 * n, scale=1 + 0.05 * n, label=f"m{6 * n:02}", date=Date(180 * n)) for n in range(3)]


def build_viewer(section):
    return build_viewer_data(section, compute_voxel_limit([section]))


def sample_layer(data, layer):
    """A layer's gray levels at every index of the viewer's grid, without the deformation."""
    sprite = np.asarray(Image.open(BytesIO(b64decode(layer["url"].partition(",")[2]))).convert("L"), float)
    _, height, width = layer["shape"]
    levels = sprite.reshape(-1, height, layer["columnCount"], width).swapaxes(1, 2).reshape(-1, height, width)
    return ndimage.affine_transform(levels, np.array(layer["matrix"]), 0, data["shape"], order=1, cval=layer["zero"])


def remove_from_brain_mask(scan, center, radius_mm):
    brain = scan.session.brain_mask
    brain = brain.with_data(brain.data & ~build_ellipsoid(brain.grid, center, radius_mm).data)
    return replace(scan, session=replace(scan.session, brain_mask=brain))


def build_growth_row(subject, interval="g", **cells):
    """A row of a cohort's growth.csv."""
    row = dict.fromkeys(GROWTH_COLUMNS, "") | {"first_session": "a", "later_session": "b", "days": 100} | cells
    return {"subject": subject, "interval": interval} | {column: str(cell) for column, cell in row.items()}
