"""The regularizer's operators, against their algebraic properties and a closed-form mass effect."""

import numpy as np
import phantom
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import erf

from regpipe.core.affine import build_affine
from regpipe.core.grid import Grid
from regpipe.core.kernels.backend import get_numpy_backend
from regpipe.core.velocity import VelocityFields
from regpipe.registration.solver.regularizer import Regularizer
from regpipe.registration.solver.settings import SolverSettings
from regpipe.registration.solver.sources import SourceBasis

SPACING_MM = 4
GRID = Grid((23, 27, 21), phantom.build_rigid_affine((20, -10, 35)) @ build_affine(SPACING_MM))
SOURCE_GRID = GRID.with_spacing(24)
BACKEND = get_numpy_backend()


def build_regularizer(tumor, csf):
    fractions = np.array([[tumor, csf, np.ones(GRID.shape)]] * 2, "f4")
    basis = SourceBasis(fractions, VelocityFields.zeros(2, GRID, BACKEND), SOURCE_GRID, (1, 1))
    return Regularizer(BACKEND, fractions, basis, SPACING_MM, SolverSettings(membrane_weight=0)), basis


def compute_inner_product(first, second):
    return sum(np.vdot(a.astype(float), b) for a, b in zip(first, second, strict=True))


@given(seed=st.integers(0, 10**6), is_preconditioner=st.booleans())
def test_operators_are_symmetric_and_positive(seed, is_preconditioner):
    rng = np.random.default_rng(seed)
    regularizer, _ = build_regularizer(*rng.random((2, *GRID.shape)))
    operator = regularizer.build_preconditioner(np.float32(0.1)) if is_preconditioner else regularizer.apply_hessian
    x, y = ([rng.standard_normal(s, "f4") for s in [(1, 3, *GRID.shape), (1, 2, *SOURCE_GRID.shape)]] for _ in range(2))
    energy = compute_inner_product(x, operator(*x))
    assert energy > 0
    assert compute_inner_product(x, operator(*y)) == pytest.approx(
        compute_inner_product(y, operator(*x)), abs=1e-6 * energy
    )


def test_a_source_exempts_expansion_but_not_rotation():
    offsets = np.indices(GRID.shape) - np.reshape([11.2, 13.1, 10.3], (3, 1, 1, 1))
    radius = np.linalg.norm(offsets, axis=0) / 3
    divergence = np.exp(-(radius**2))
    # By Gauss's theorem, the radial field of a Gaussian source.
    expansion = offsets * (np.sqrt(np.pi) / 4 * erf(radius) - radius / 2 * divergence) / radius**3
    rotation = np.cross([0, 0, 1], expansion, axisb=0, axisc=0)
    regularizer, basis = build_regularizer(np.zeros(GRID.shape), np.zeros(GRID.shape))
    basis.compartments[0] = divergence

    def compute_energy_ratio(field):
        states = ([field[None].astype("f4"), np.full((1, 2, *SOURCE_GRID.shape), z, "f4")] for z in (1, 0))
        # The field does not vanish at the grid's boundary, whose energy would dominate.
        with_source, without = (regularizer.apply_hessian(*state)[0][..., 4:-4, 4:-4, 4:-4] for state in states)
        return np.sum(with_source**2) / np.sum(without**2)

    assert compute_energy_ratio(expansion) < 0.05
    assert compute_energy_ratio(rotation) > 1
