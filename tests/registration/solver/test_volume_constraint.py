"""The solver with `preserve_tumor_volume`."""

import numpy as np
import phantom
import pytest

import regpipe
from regpipe.comparison.metrics.group import compute_group_metrics
from regpipe.core.kernels.backend import get_numpy_backend
from regpipe.core.resampling import resample_volume
from regpipe.core.velocity import VelocityFields
from regpipe.data.options import Options
from regpipe.preprocessing.alignment import align_sessions
from regpipe.registration.solver.solve import solve_group
from regpipe.registration.stack import build_image_stack


@pytest.fixture(scope="module")
def expanding_scans():
    """A tumor whose radius grows from 10 to 12 mm by expansion alone."""
    return [
        phantom.simulate_scan(displacement_mm, tumor_mm=10, seed=seed) for seed, displacement_mm in enumerate((0, 2.3))
    ]


@pytest.fixture(scope="module")
def unconstrained(expanding_scans):
    return regpipe.register(**phantom.build_inputs(expanding_scans), labels=[scan.labels for scan in expanding_scans])


def compute_propagated_tumor_ratio(result):
    """The last tumor's volume after propagation to the first scan, over its own, from the phantom's closed form."""
    first, last = result.scans
    points = np.mgrid[-26:26:0.7, -26:26:0.7, -26:26:0.7].reshape(3, -1) + phantom.TUMOR_CENTER[:, None]

    def count_tumor_points(points_in_last):
        return np.sum(
            np.linalg.norm(phantom.invert_mass_effect(points_in_last.T, 2.3) - phantom.TUMOR_CENTER, axis=1) < 10
        )

    return count_tumor_points(last.to_mean(first.from_mean(points))) / count_tumor_points(points)


def compute_tissue_dice(result):
    return np.mean([m.value for m in compute_group_metrics(result) if m.metric == "dice" and m.label in ("1", "2")])


@pytest.mark.parametrize("has_masks", [True, False])
def test_an_expanding_tumor_keeps_its_volume_and_tissue_stays_aligned(expanding_scans, unconstrained, has_masks):
    inputs = phantom.build_inputs(expanding_scans) | ({} if has_masks else {"tumor_masks": None})
    constrained = regpipe.register(
        **inputs, labels=[scan.labels for scan in expanding_scans], preserve_tumor_volume=True
    )
    assert compute_propagated_tumor_ratio(unconstrained) ** -2 > 1.5
    assert compute_propagated_tumor_ratio(constrained) == pytest.approx(1, abs=1.1**0.5 - 1)
    assert compute_tissue_dice(constrained) > compute_tissue_dice(unconstrained) - 0.02
    assert min(scan.jacobian.data.min() for scan in constrained.scans) > 0


def test_constraint_is_inactive_without_a_tumor():
    scans = [
        phantom.simulate_scan(displacement_mm, tumor_mm=0, seed=seed) for seed, displacement_mm in enumerate((0, 3))
    ]
    result = regpipe.register(**phantom.build_inputs(scans), preserve_tumor_volume=True)
    assert phantom.compute_landmark_error(result, scans) < 0.25


def test_torch_gives_the_same_constrained_fields(unconstrained, tensor_backend):
    sessions = [scan.session for scan in unconstrained.scans]
    stack = build_image_stack(sessions, align_sessions(sessions, Options())[1])
    expected, actual = (
        solve_group(stack, backend, preserve_tumor_volume=True)[0].forward.vectors
        for backend in (get_numpy_backend(), tensor_backend)
    )
    assert abs(actual - expected).mean() < 0.01 < 0.1 * abs(expected).max()


def test_tumor_expansion_in_the_initial_velocities_is_removed(unconstrained):
    sessions, backend = [scan.session for scan in unconstrained.scans], get_numpy_backend()
    stack = build_image_stack(sessions, align_sessions(sessions, Options())[1])
    fields = [scan.deformation.forward for scan in unconstrained.scans]
    velocities = [field.to_voxel_displacements() for field in fields]
    for deformation in solve_group(
        stack, backend, VelocityFields(backend.to_device(velocities), fields[0].grid, backend), True
    ):
        jacobian = resample_volume(deformation.forward.compute_jacobian(), stack.grid).data
        assert jacobian[stack.tumor_masks[0] & stack.tumor_masks[1]].mean() == pytest.approx(1, abs=0.02)
