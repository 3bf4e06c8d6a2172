"""Multi-contrast registration. The FLAIR of `build_series` is constant, so only the other contrasts carry signal."""

from dataclasses import replace
from functools import cache

import numpy as np
import phantom
import pytest

from regpipe.core.kernels.backend import get_numpy_backend
from regpipe.data.alignment import LinearAlignment
from regpipe.data.options import Options
from regpipe.errors import InputError
from regpipe.io.session import read_session
from regpipe.registration.group import register_group
from regpipe.registration.method import load_method
from regpipe.registration.similarity.linearization import PyramidLevel
from regpipe.registration.solver.settings import SolverSettings
from regpipe.registration.solver.solve import solve_group
from regpipe.registration.stack import build_image_stack

DISPLACEMENTS_MM = (0, 2, 4)
SECONDARY_SHAPE = (44, 54, 40)
SECONDARY_AFFINE = phantom.build_centered_affine(
    SECONDARY_SHAPE, phantom.build_rigid_affine((-7, 11, 4))[:3, :3] @ np.diag([2.4, -2.4, 2.4])
)


@cache
def build_series():
    """The phantoms, and sessions with an inverted "t1" on another grid and a "t2" of pure noise."""
    scans, sessions = [phantom.simulate_scan(displacement_mm) for displacement_mm in DISPLACEMENTS_MM], []
    for seed, (displacement_mm, scan) in enumerate(zip(DISPLACEMENTS_MM, scans, strict=True)):
        session = read_session(
            {"flair": scan.image, "brain_mask": scan.brain, "tumor_mask": scan.tumor}, name=f"session {seed}"
        )
        secondary = phantom.simulate_scan(
            displacement_mm, affine=SECONDARY_AFFINE, shape=SECONDARY_SHAPE, seed=seed, gain=-10 * (1 + seed)
        )
        t1 = read_session({"flair": secondary.image}, name="t1").image
        t2 = t1.with_data(np.random.default_rng(seed).normal(100, 10, t1.grid.shape).astype("f4"))
        sessions.append(
            replace(
                session,
                image=session.image.with_data(session.brain_mask.data * np.float32(100)),
                secondary_images={"t1": t1, "t2": t2},
            )
        )
    return scans, sessions


def build_identity_alignment(sessions):
    return LinearAlignment(sessions[0].image.grid, [np.eye(4)] * len(sessions))


def register_contrasts(sessions, *contrasts):
    return register_group(
        sessions, build_identity_alignment(sessions), load_method(Options(contrasts=contrasts, device="cpu"))
    )


@pytest.mark.parametrize("contrasts", [("t1",), ("flair", "t1", "t2")])
def test_one_informative_contrast_is_sufficient(contrasts):
    scans, sessions = build_series()
    assert phantom.compute_landmark_error(register_contrasts(sessions, *contrasts), scans) < 0.25


def test_an_unrequested_contrast_is_ignored():
    scans, sessions = build_series()
    assert phantom.compute_landmark_error(register_contrasts(sessions, "flair"), scans) > 1.5


def test_a_contrast_is_compared_among_the_sessions_that_have_it():
    scans, (first, second, third) = build_series()
    result = register_contrasts([first, replace(second, secondary_images={}), third], "flair", "t1")
    assert phantom.compute_landmark_error(replace(result, scans=result.scans[::2]), scans[::2]) < 0.25


@pytest.mark.parametrize("is_padded", [False, True])
def test_a_slab_is_compared_only_within_its_field_of_view(is_padded):
    scans, (first, second, third) = build_series()
    t1, box = second.secondary_images["t1"], (slice(14, 26), slice(0, SECONDARY_SHAPE[1]), slice(0, SECONDARY_SHAPE[0]))
    slab = t1.with_data(np.pad(t1.data[box], ((14, 14), (0, 0), (0, 0)))) if is_padded else t1.crop(box)
    sessions = [first, replace(second, secondary_images={"t1": slab}), third]
    full_mask, slab_mask, _ = map(
        np.isfinite,
        build_image_stack(sessions, build_identity_alignment(sessions), ["t1"]).secondary_images["t1"].values(),
    )
    assert 0.45 < slab_mask.sum() / full_mask.sum() < 0.6  # the middle 26 to 29 mm of an ellipsoid 76 mm high
    assert phantom.compute_landmark_error(register_contrasts(sessions, "t1"), scans) < 0.35


def test_a_contrast_of_a_single_session_is_omitted():
    _, (first, second, _) = build_series()
    sessions = [first, replace(second, secondary_images={})]
    assert (
        build_image_stack(sessions, build_identity_alignment(sessions), ["flair", "t1", "t1ce"]).secondary_images == {}
    )


def test_sessions_that_no_contrast_connects_are_rejected():
    _, (session, *_) = build_series()
    contrasts = enumerate(["t1", "t1", "t2", "t2"])
    sessions = [
        replace(session, name=f"session {n}", secondary_images={contrast: session.secondary_images[contrast]})
        for n, contrast in contrasts
    ]
    with pytest.raises(InputError, match="session 2 cannot be compared with the other scans in t1, t2"):
        build_image_stack(sessions, build_identity_alignment(sessions), ["t1", "t2"])


def test_groupnet_uses_only_the_primary_contrast():
    _, sessions = build_series()
    network = load_method(Options(methods=("groupnet",), device="cpu", refine=False))
    primary_only, with_secondary = (
        network.run(build_image_stack(sessions, build_identity_alignment(sessions), [name])) for name in ("flair", "t1")
    )
    np.testing.assert_array_equal(primary_only[0].forward.vectors, with_secondary[0].forward.vectors)


def build_misaligned_sessions():
    """Sessions with a textured FLAIR. The first t1 is misaligned by 1.5 mm and 1 degree; the second is missing."""
    scans, sessions = build_series()
    first, second, third = (
        replace(
            session,
            image=read_session({"flair": scan.image}, name="flair").image,
            secondary_images={"t1": session.secondary_images["t1"]},
        )
        for scan, session in zip(scans, sessions, strict=True)
    )
    t1 = first.secondary_images["t1"]
    shifted = replace(t1, grid=t1.grid.transform(phantom.build_rigid_affine((0, 1, 0), (1, -1, 0.5))))
    return [replace(first, secondary_images={"t1": shifted}), replace(second, secondary_images={}), third]


def test_a_misaligned_contrast_does_not_bias_the_fields():
    scans, sessions = build_series()[0], build_misaligned_sessions()
    primary_only, with_secondary = (
        phantom.compute_landmark_error(register_contrasts(sessions, *names), scans)
        for names in (["flair"], ["flair", "t1"])
    )
    assert with_secondary < 1.1 * primary_only


def test_torch_gives_the_same_fields_with_contrasts(tensor_backend):
    sessions = build_misaligned_sessions()
    stack = build_image_stack(sessions, build_identity_alignment(sessions), ["flair", "t1"])
    settings = SolverSettings(levels=(PyramidLevel(4, 8, 2, 0.3), PyramidLevel(4, 8, 2, 0.3)))
    expected, actual = (
        solve_group(stack, backend, settings=settings)[0].forward.vectors
        for backend in (get_numpy_backend(), tensor_backend)
    )
    assert abs(expected).max() > 1
    assert abs(actual - expected).mean() < 0.02
