"""nilearn's symmetric ICBM 2009a template and tissue probabilities. The arrays are cached, so read-only."""

from functools import cache
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from regpipe.core.affine import build_affine
from regpipe.core.grid import Grid, build_header_grid
from regpipe.core.volume import Volume
from regpipe.io.images.reader import read_image


@cache
def load_t1() -> Volume:
    """The skull-stripped T1, from 0 to 1."""
    return _load_template("t1")


@cache
def load_gray_matter() -> Volume:
    return _load_template("gm")


@cache
def load_white_matter() -> Volume:
    return _load_template("wm")


@cache
def load_brain_mask() -> Volume:
    """Includes the ventricles and the sulcal CSF."""
    return _freeze_volume(load_t1().data > 0, load_t1().grid)


def get_cropped_grid() -> Grid:
    """The 176x224x176 voxels of 1 mm around the template's brain. Array axes run along S, A and R."""
    return build_header_grid((176, 224, 176), build_affine(shift=(-88, -129, -72)))


def _load_template(kind: str) -> Volume:
    nilearn = find_spec("nilearn")  # importing it would take longer than reading the files
    if nilearn is None or nilearn.origin is None:
        raise ModuleNotFoundError("nilearn provides the ICBM template, and is not installed", name="nilearn")
    directory = Path(nilearn.origin).parent / "datasets" / "data"
    volume = read_image(directory / f"mni_icbm152_{kind}_tal_nlin_sym_09a_converted.nii.gz")
    return _freeze_volume(volume.data / volume.data.max(), volume.grid)


def _freeze_volume(data: np.ndarray, grid: Grid) -> Volume:
    data.setflags(write=False)
    return Volume(data, grid)
