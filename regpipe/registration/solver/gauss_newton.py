"""One Gauss-Newton step for all velocity fields of a group."""

import math
from collections.abc import Callable

from regpipe.core.filters import build_dct_basis
from regpipe.core.kernels.backend import Array, Backend, State
from regpipe.registration.similarity.linearization import LinearizedDataTerm
from regpipe.registration.solver.regularizer import Operator, Regularizer
from regpipe.registration.solver.volume_constraint import VolumeConstraint

# The slowest modes lie in the lesion and around the brain, where the data term is far weaker than its mean.
_DAMPING_FRACTION = 0.07


def compute_gauss_newton_step(
    backend: Backend,
    velocities: Array,
    sources: Array,
    data_term: LinearizedDataTerm,
    regularizer: Regularizer,
    iteration_count: int,
    constraint: VolumeConstraint | None,
) -> tuple[Array, Array]:
    """Solve H update = -g for the total energy, and return the updates of `velocities` and `sources`.

    `velocities` are (scans, 3, *control points), and `sources` (scans, 2, *source grid). Both sum to zero
    over the scans, so the system is solved in an orthonormal basis of that subspace, which has one field fewer.
    """
    basis = backend.to_device(build_dct_basis(len(velocities))[1:])
    negative_gradient = -data_term.gradient
    if constraint:
        negative_gradient += constraint.negative_gradient
        iteration_count *= 2  # the preconditioner omits the constraint

    def mix(matrix: Array, fields: Array) -> Array:
        return (matrix @ fields.reshape(len(fields), -1)).reshape(-1, *fields.shape[1:])

    def apply_hessian(velocity_update: Array, source_update: Array) -> tuple[Array, Array]:
        per_scan = mix(basis.T, velocity_update)
        product = data_term.apply_hessian(per_scan)
        if constraint:
            product += constraint.apply_hessian(per_scan)
        velocity_product, source_product = regularizer.apply_hessian(velocity_update, source_update)
        velocity_product += mix(basis, product)
        return velocity_product, source_product

    def pack(velocity_part: Array, source_part: Array) -> Array:
        return backend.xp.concatenate([velocity_part.reshape(-1), source_part.reshape(-1)])

    def unpack(vector: Array) -> tuple[Array, Array]:
        size = len(basis) * math.prod(velocities.shape[1:])
        return vector[:size].reshape(-1, *velocities.shape[1:]), vector[size:].reshape(-1, *sources.shape[1:])

    def flatten(operator: Operator) -> Callable[[Array], Array]:
        return lambda vector: pack(*operator(*unpack(vector)))

    velocity_gradient, source_gradient = regularizer.apply_hessian(mix(basis, velocities), mix(basis, sources))
    rhs = pack(mix(basis, negative_gradient) - velocity_gradient, -source_gradient)
    damping = _DAMPING_FRACTION * data_term.mean_eigenvalue.mean() / len(velocities) + 1e-6
    precondition = regularizer.build_preconditioner(damping)
    velocity_update, source_update = unpack(
        _solve_pcg(backend, flatten(apply_hessian), rhs, flatten(precondition), iteration_count)
    )
    return mix(basis.T, velocity_update), mix(basis.T, source_update)


def _solve_pcg(
    backend: Backend,
    operator: Callable[[Array], Array],
    rhs: Array,
    precondition: Callable[[Array], Array],
    iteration_count: int,
) -> Array:
    """Preconditioned conjugate gradients from 0, without a convergence test, which would synchronize a GPU."""

    def update(solution: Array, residual: Array, direction: Array, previous_rho: Array) -> State:
        preconditioned = precondition(residual)
        rho = _dot(residual, preconditioned)
        direction = preconditioned + direction * (rho / previous_rho)
        product = operator(direction)
        alpha = rho / (_dot(direction, product) + 1e-20)
        return solution + alpha * direction, residual - alpha * product, direction, rho + 1e-20

    zeros, initial_rho = backend.xp.zeros_like(rhs), backend.xp.ones_like(rhs.reshape(-1)[0])
    return backend.run_iterations(update, (zeros, rhs, zeros, initial_rho), iteration_count)[0]


def _dot(first: Array, second: Array) -> Array:
    return first.reshape(-1) @ second.reshape(-1)
