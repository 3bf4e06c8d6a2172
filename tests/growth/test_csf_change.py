"""The change in CSF volume, with and without tissue labels."""

import pytest
from growth_phantom import (
    COARSE_GRID,
    VENTRICLE_CENTER,
    apply_identity,
    build_scan,
    get_ball_ml,
    get_components,
    make_ball,
    make_expansion,
    measure_scans,
)

from regpipe.data.cohort import BUILT_IN_SOURCE


@pytest.mark.parametrize(
    ("csf_intensity", "names", "source"),
    [(0.1, {}, "dark fluid"), (0.1, {2: "CSF"}, "labels"), (3, {2: "CSF"}, "labels")],
)
@pytest.mark.parametrize(
    "deform", [make_expansion(13, 11, VENTRICLE_CENTER), apply_identity], ids=["registered", "missed"]
)
def test_a_shrinking_ventricle_is_measured(csf_intensity, names, source, deform):
    shared = {"csf_intensity": csf_intensity, "tissue_names": names}
    first = build_scan(make_ball(5), csf=make_ball(13, VENTRICLE_CENTER), **shared)
    (growth,) = measure_scans(first, build_scan(make_ball(5), deform, csf=make_ball(11, VENTRICLE_CENTER), **shared))
    assert growth.csf_source == source
    assert growth.csf_change_ml == pytest.approx(get_ball_ml(11) - get_ball_ml(13), rel=0.2)


def test_bright_csf_without_labels_is_not_measured():
    scan = build_scan(make_ball(5), csf=make_ball(13, VENTRICLE_CENTER), csf_intensity=3, grid=COARSE_GRID)
    (growth,) = measure_scans(scan, scan)
    assert (growth.csf_change_ml, growth.csf_source) == (None, None)


def test_built_in_tissue_labels_do_not_change_growth():
    def measure_values(**session_fields):
        shared = {"grid": COARSE_GRID, **session_fields}
        first = build_scan(make_ball(8), csf=make_ball(13, VENTRICLE_CENTER), **shared)
        later = build_scan(make_ball(10), make_expansion(8, 10), csf=make_ball(11, VENTRICLE_CENTER), **shared)
        (growth,) = measure_scans(first, later)
        return growth.csf_source, growth.csf_change_ml, *get_components(growth), *growth.shifts_mm, growth.displaced_ml

    unlabeled = measure_values()
    names = {1: "CSF"}  # wrong on purpose: label 1 is tissue
    assert measure_values(tissue_names=names, sources={"labels": f"{BUILT_IN_SOURCE} on FLAIR"}) == unlabeled
    assert measure_values(tissue_names=names, sources={"labels": "supplied"})[1] != unlabeled[1]
