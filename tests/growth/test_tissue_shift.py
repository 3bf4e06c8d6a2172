"""The displacement of normal tissue and of the midline against closed forms."""

from dataclasses import replace

import numpy as np
import phantom
import pytest
from growth_phantom import COARSE_GRID, RADII, build_scan, get_ball_ml, make_ball, make_expansion, measure_scans

from regpipe.core.affine import apply_affine
from regpipe.growth.shift import BANDS_MM


def test_displacement_decays_with_the_inverse_square_of_distance():
    center = np.zeros((3, 1))
    (growth,) = measure_scans(
        build_scan(make_ball(12, center)), build_scan(make_ball(16, center), make_expansion(12, 16, center))
    )
    for (near, far), shift in zip(BANDS_MM[:2], growth.shifts_mm, strict=False):
        radii = 12 + np.linspace(near, far, 1000)
        assert shift == pytest.approx(np.average(np.cbrt(radii**3 + 16**3 - 12**3) - radii, weights=radii**2), rel=0.1)
    max_radius = max(np.roots([3 * 2, 3 * 2**2, 2**3 - (16**3 - 12**3)]))  # where the shift is 2 mm
    assert growth.displaced_ml == pytest.approx(get_ball_ml(max_radius) - get_ball_ml(12), rel=0.1)


@pytest.mark.parametrize(("degrees", "shift_mm"), [((0, 0, 0), 5), ((10, -18, 25), -5)])
def test_midline_shift_is_signed_and_robust_to_tilt_and_misalignment(degrees, shift_mm):
    misalignment = phantom.build_rigid_affine((0.5, 1, -1.5), (-0.3 * shift_mm, 0.5, 0))

    def deform(points):
        inner = (1 - np.linalg.norm(points / RADII, axis=0) ** 4).clip(0) ** 2
        return apply_affine(misalignment, points + np.array([[shift_mm], [3], [0]]) * inner)

    tilt = phantom.build_rigid_affine(degrees, (2, -1, 0))
    tilted = {"pose": tilt, "scaling": np.linalg.inv(tilt), "grid": COARSE_GRID}  # the mean space is the scanner's
    later = replace(build_scan(make_ball(8), deform, **tilted), affine=tilt @ np.linalg.inv(tilt @ misalignment))
    (growth,) = measure_scans(build_scan(make_ball(8), **tilted), later)
    assert growth.midline_shift_mm == pytest.approx(shift_mm, rel=0.1)
