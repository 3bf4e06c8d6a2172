"""Loss terms that groupwise and pairwise networks share."""

from functools import reduce

import torch
from torch import Tensor

type LossTerms = dict[str, Tensor]
"""Scalars by name: "loss" is minimized, and "score" selects the best epoch and drives the scheduler."""


def compute_weighted_mean(values: Tensor, weight: Tensor) -> Tensor:
    return (values * weight).sum() / (weight.sum() + 1e-6)


def compute_diffusion_regularizer(fields: Tensor, weight: Tensor | None = None) -> Tensor:
    """The mean squared forward difference of (..., 3, *shape) fields. `weight` is (*shape)."""
    squares = {axis: fields.diff(dim=axis).square() for axis in (-3, -2, -1)}
    if weight is not None:
        squares = {axis: square * weight.narrow(axis, 1, square.shape[axis]) for axis, square in squares.items()}
    return reduce(torch.add, (square.mean() for square in squares.values())) / 3
