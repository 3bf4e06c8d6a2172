"""The transform between two spaces of a result, composed through the mean space."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial, reduce
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from regpipe.core.affine import apply_affine
from regpipe.core.displacement import DisplacementField
from regpipe.core.grid import Grid
from regpipe.core.kernels import cpu
from regpipe.core.threads import limit_threads, parallel_map
from regpipe.core.volume import Volume
from regpipe.errors import InputError
from regpipe.io import icbm
from regpipe.io.images.itk import write_field
from regpipe.io.images.reader import read_volume
from regpipe.io.result import SavedResult, SavedScan, read_result, read_saved_field
from regpipe.spaces.names import Space, SpaceName, find_space

type _PointFunction = Callable[[np.ndarray], np.ndarray]

_MIN_FIELD_SPACING_MM, _MAX_FIELD_SPACING_MM = 1, 2


@dataclass(frozen=True, eq=False)
class Transform:
    """Maps points and images from `source` to `target`. Fields are read on first use."""

    result: SavedResult
    source: Space
    target: Space

    def points(self, points: ArrayLike) -> np.ndarray:
        """Transform (3, ...) RAS points from the source to the target."""
        points = np.asarray(points, float)
        if points.shape[:1] != (3,):
            raise ValueError(f"points must have shape (3, ...), not {points.shape}")
        return _apply_chain(self._forward_chain, points.reshape(3, -1)).reshape(points.shape)

    def find_extrapolated(self, points: np.ndarray) -> np.ndarray:
        """A mask of the (3, n) RAS points of the source that leave the grid of any field."""
        is_extrapolated = np.zeros(points.shape[1], bool)
        for step in self._forward_chain:
            if isinstance(step, DisplacementField):
                is_extrapolated |= ~step.covers(points)
            points = step(points)
        return is_extrapolated

    def resample_image(self, volume: Volume, reference_grid: Grid, *, labels: bool) -> Volume:
        """Interpolate once, with 0 outside `volume`: linearly into float32, or by nearest neighbor for `labels`."""
        data = volume.data if labels else volume.data.astype(np.float32, copy=False)
        chain: list[_PointFunction] = [*self._inverse_chain, partial(apply_affine, volume.grid.inverse)]

        def sample_values(points: np.ndarray) -> np.ndarray:
            indices = _apply_chain(chain, points)
            if labels:
                values = data.take(np.ravel_multi_index(tuple((indices + 0.5).astype(int)), data.shape, mode="clip"))
            else:
                values = cpu.sample_points(data[None], indices)[0]
            is_inside = (indices >= -0.5) & (indices < np.array(data.shape)[:, None] - 0.5)  # as in ITK
            return np.where(is_inside.all(axis=0), values, 0)

        out = np.empty(reference_grid.shape, data.dtype)
        return Volume(_evaluate_on_grid(sample_values, reference_grid, out), reference_grid)

    def save_field(self, path: Path, reference_grid: Grid | None = None) -> None:
        """Write the field with which `antsApplyTransforms -t` resamples images of the source to `reference_grid`.

        The default is the target's grid or, if its image is missing, the grid of its `from_mean`, which covers it.
        """
        if not reference_grid and isinstance(self.target, SavedScan) and not self.target.image.exists():
            reference_grid = read_saved_field(self.target.from_mean).grid
        grid = reference_grid or self.read_target_grid()
        spacing = np.maximum(grid.spacing / np.ceil(grid.spacing / _MAX_FIELD_SPACING_MM - 1e-3), _MIN_FIELD_SPACING_MM)
        margin = grid.spacing.max() / 2
        field_grid = grid.remove_shear().with_spacing(spacing).enclose_points(grid.get_corners(), margin)
        chain, vectors = self._inverse_chain, np.empty((3, *field_grid.shape), np.float32)
        _evaluate_on_grid(lambda points: _apply_chain(chain, points) - points, field_grid, vectors)
        write_field(path, vectors, field_grid)

    def read_target_grid(self) -> Grid:
        """The grid of the target's image: the mean, the template or the scan."""
        if not isinstance(scan := self.target, SavedScan):
            return self.result.read_mean_grid() if self.target == "mean" else icbm.load_t1().grid
        hint = f"restore scan {scan.number}, or give an image on its grid as --reference"
        try:
            grid = read_volume(scan.image).grid
        except InputError as error:
            raise InputError(f"{error}; {hint}") from error
        if not read_saved_field(scan.from_mean).covers(grid.get_corners()).all():
            raise InputError(f"{scan.image}: its grid has changed since it was registered; {hint}")
        return grid

    @cached_property
    def _forward_chain(self) -> list[_PointFunction]:
        return self._build_chain(self.source, self.target)

    @cached_property
    def _inverse_chain(self) -> list[_PointFunction]:
        """Resampling maps each voxel of the target to the source."""
        return self._build_chain(self.target, self.source)

    def _build_chain(self, start: Space, end: Space) -> list[_PointFunction]:
        return [] if start == end else [self._load_step(start, inverse=False), self._load_step(end, inverse=True)]

    def _load_step(self, space: Space, *, inverse: bool) -> _PointFunction:
        """Maps points from `space` to the mean space. The fields are named by their opposite effect on images."""
        if isinstance(space, SavedScan):
            return read_saved_field(space.to_mean if inverse else space.from_mean)
        affine = np.eye(4) if space == "mean" or self.result.in_icbm else self._icbm_affine
        return partial(apply_affine, np.linalg.inv(affine) if inverse else affine)

    @cached_property
    def _icbm_affine(self) -> np.ndarray:
        from regpipe.spaces.icbm import fit_icbm

        with limit_threads(None):  # after the import, which loads scipy's own BLAS
            return fit_icbm(self.result)


def open_transform(result: str | os.PathLike[str], source: SpaceName, target: SpaceName) -> Transform:
    """The transform between two spaces of a result, which is given by its directory or result.json."""
    saved = read_result(result)
    return Transform(saved, find_space(saved, source), find_space(saved, target))


def _apply_chain(chain: list[_PointFunction], points: np.ndarray) -> np.ndarray:
    return reduce(lambda transformed, step: step(transformed), chain, points)


def _evaluate_on_grid(function: _PointFunction, grid: Grid, out: np.ndarray) -> np.ndarray:
    """Fill `out`, (..., *grid.shape), with a `function` of (3, n) voxel centers, slice by slice to stay in cache."""
    first_points = apply_affine(grid.affine, np.indices((1, *grid.shape[1:])).reshape(3, -1))

    def fill_slice(index: int) -> None:
        view = out[..., index, :, :]
        view[...] = function(first_points + index * grid.affine[:3, :1]).reshape(view.shape)

    with limit_threads(None):
        parallel_map(fill_slice, range(grid.shape[0]))
    return out
