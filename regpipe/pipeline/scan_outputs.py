"""The images and fields that a result has for each scan."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, cast

import numpy as np

from regpipe.core.displacement import DisplacementField
from regpipe.core.grid import Grid
from regpipe.core.resampling import resample_volume, warp_volume
from regpipe.core.volume import Volume
from regpipe.data.registration import RegisteredScan
from regpipe.io.images.header import is_orthogonal
from regpipe.io.images.itk import write_field
from regpipe.io.images.nifti import write_image, write_quantized, write_quantized_slabs
from regpipe.io.images.reader import is_itk_readable

if TYPE_CHECKING:
    from regpipe.growth.measure import Growth

type Writer = Callable[[Path], None]

_JACOBIAN_PRECISION = 2**-10
_SLAB_VOXELS = 1_000_000
_COMPACT_SPACINGS_MM = {"to_mean": 4, "from_mean": 3}  # the solver's own


def build_scan_writers(scan: RegisteredScan, growth: "Growth | None") -> dict[str, Writer]:
    """A writer for each file, by its key in the manifest. Each volume exists only while it is written."""
    session = scan.session
    writers: dict[str, Writer] = {
        "to_mean": lambda path: write_field(path, scan.to_mean.vectors, scan.to_mean.grid),
        "from_mean": lambda path: write_field(path, scan.from_mean.vectors, scan.from_mean.grid),
        "warped": lambda path: _write_warped(path, session.image, scan.to_mean, scan.grid),
        "warped_brain": lambda path: write_image(path, scan.warped_brain),
        "jacobian": lambda path: _write_jacobian(path, scan),
    }
    if session.tumor_mask:
        writers["warped_tumor"] = lambda path: write_image(path, scan.warped_tumor)
    elif unmatched := scan.unmatched:
        writers["unmatched"] = lambda path: write_image(path, unmatched)
    if growth and (model := growth.model):
        writers["log_jacobian"] = lambda path: write_quantized(
            path, model.compute_log_jacobian(scan.grid), _JACOBIAN_PRECISION
        )
        if session.tumor_mask:
            writers["infiltration"] = lambda path: write_image(path, cast(Volume, growth.infiltration))
    image_path = session.paths.get(session.primary_column)
    if not image_path or not is_itk_readable(image_path):  # ANTs must be able to apply the fields to `image`
        writers["image"] = lambda path: write_image(path, _remove_shear(session.image))
    return writers


def build_compact_writers(scan: RegisteredScan) -> dict[str, Writer]:
    """Only the files from which `regpipe.load` and the session's own files restore the others."""
    writers: dict[str, Writer] = {
        key: partial(_write_compact_field, getattr(scan, key), spacing) for key, spacing in _COMPACT_SPACINGS_MM.items()
    }
    if unmatched := scan.unmatched:
        writers["unmatched"] = lambda path: write_image(path, unmatched)
    return writers


def _write_compact_field(field: DisplacementField, spacing_mm: float, path: Path) -> None:
    if field.grid.spacing.min() < 0.99 * spacing_mm:
        field = DisplacementField.from_function(field, field.grid.with_spacing(spacing_mm))
    write_field(path, field.vectors, field.grid, compact=True)


def _write_warped(path: Path, volume: Volume, field: DisplacementField, grid: Grid, precision: float = 1e-30) -> None:
    """Warp one slab at a time, which stays in the CPU cache."""
    slabs = (warp_volume(volume, field, slab).data for slab in grid.split_into_slabs(_SLAB_VOXELS))
    write_quantized_slabs(path, grid, slabs, volume.data, precision)


def _write_jacobian(path: Path, scan: RegisteredScan) -> None:
    identity = DisplacementField.from_affine(np.eye(4), scan.grid)
    _write_warped(path, scan.nonlinear_field.compute_jacobian(), identity, scan.grid, _JACOBIAN_PRECISION)


def _remove_shear(image: Volume) -> Volume:
    return image if is_orthogonal(image.grid.affine) else resample_volume(image, image.grid.remove_shear())
