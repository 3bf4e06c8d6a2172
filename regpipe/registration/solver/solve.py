"""Groupwise diffeomorphic registration: coarse-to-fine Gauss-Newton optimization of stationary velocity fields."""

from collections.abc import Callable
from dataclasses import replace
from itertools import count

import numpy as np

from regpipe.core.displacement import Deformation
from regpipe.core.kernels.backend import Backend
from regpipe.core.progress import report_progress
from regpipe.core.velocity import VelocityFields
from regpipe.core.volume import Volume
from regpipe.data.stack import ImageStack
from regpipe.registration.noncorrespondence.detection import mask_lesion_candidates, mask_noncorrespondence
from regpipe.registration.similarity.data_term import DataTerm
from regpipe.registration.solver.gauss_newton import compute_gauss_newton_step
from regpipe.registration.solver.regularizer import Regularizer
from regpipe.registration.solver.settings import SolverSettings
from regpipe.registration.solver.sources import SourceBasis
from regpipe.registration.solver.volume_constraint import VolumeConstraint

_DEFAULT_SETTINGS = SolverSettings()


def solve_group(
    stack: ImageStack,
    backend: Backend,
    initial_velocities: VelocityFields | None = None,
    preserve_tumor_volume: bool = False,
    settings: SolverSettings = _DEFAULT_SETTINGS,
) -> list[Deformation]:
    """Estimate one diffeomorphism per scan, from velocity fields that sum to zero.

    In scans without a tumor mask, non-corresponding tissue is detected and used as the mask. `preserve_tumor_volume`
    masks all lesion candidates instead, because a tumor that only expands has a correspondence everywhere.
    """
    if stack.unmasked_indices and preserve_tumor_volume:
        stack = mask_lesion_candidates(stack)
    elif stack.unmasked_indices:
        report_progress("Finding unmatched tissue")
        first_level = replace(settings, levels=settings.levels[:1])
        stack = mask_noncorrespondence(
            stack, lambda coarse_stack: _optimize_velocities(coarse_stack, backend, None, first_level).to_deformations()
        )

    counter, iteration_count = count(), sum(level.iteration_count for level in settings.levels)

    def report_step() -> None:
        report_progress("Registering", next(counter), iteration_count)

    report_step()
    velocities = _optimize_velocities(stack, backend, initial_velocities, settings, preserve_tumor_volume, report_step)
    deformations = velocities.to_unfolded_deformations()
    for scan in stack.unmasked_indices:
        deformations[scan] = replace(deformations[scan], noncorrespondence=Volume(stack.tumor_masks[scan], stack.grid))
    return deformations


def _optimize_velocities(
    stack: ImageStack,
    backend: Backend,
    initial_velocities: VelocityFields | None,
    settings: SolverSettings,
    preserve_tumor_volume: bool = False,
    on_step: Callable[[], None] = lambda: None,
) -> VelocityFields:
    data_term = DataTerm(stack, backend, settings.tumor_margin_mm)
    velocities = initial_velocities and initial_velocities.to(backend)
    source_grid = stack.grid.with_spacing(settings.source_spacing_mm)
    sources = backend.to_device(np.zeros((len(stack.images), len(settings.source_scales), *source_grid.shape)))
    for level in settings.levels:
        grid, regularizer, constraint = data_term.set_level(level), None, None
        velocities = velocities.resample(grid) if velocities else VelocityFields.zeros(len(stack.images), grid, backend)
        for _ in range(level.iteration_count):
            linearized = data_term.linearize(velocities)
            if not regularizer:  # the weights are fixed at a level's first linearization
                fractions = data_term.sample_tissue_fractions()
                source_basis = SourceBasis(fractions, velocities, source_grid, settings.source_scales)
                regularizer = Regularizer(backend, fractions, source_basis, level.control_spacing_mm, settings)
                if preserve_tumor_volume:
                    constraint = VolumeConstraint(backend, fractions, linearized, settings.volume_penalty_weight)
            if constraint:
                constraint.update_multipliers(data_term.positions)
            update, source_update = compute_gauss_newton_step(
                backend, velocities.values, sources, linearized, regularizer, settings.cg_iteration_count, constraint
            )
            velocities, sources = velocities.add_update(update), sources + source_update
            on_step()
        if level is not settings.levels[-1]:
            data_term.equalize_blur()
        if level is settings.levels[0]:
            data_term.enable_rigid_offsets()
    assert velocities
    return velocities
