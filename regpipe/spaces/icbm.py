"""Registering the ICBM template to the mean of a result that is not in ICBM space."""

import numpy as np

from regpipe.core.intensity import subtract_black_level
from regpipe.core.progress import report_progress
from regpipe.errors import InputError
from regpipe.io.images.reader import read_image, read_volume
from regpipe.io.result import SavedResult
from regpipe.preprocessing.template_registration.search import is_template_fit_plausible, register_template


def fit_icbm(result: SavedResult) -> np.ndarray:
    """The 4x4 affine from ICBM RAS points to the mean space's. It depends only on the result's files."""
    if not result.mean:
        raise InputError(
            f"{result.manifest_path}: has no mean to fit the ICBM template to; run `regpipe measure` first"
        )
    report_progress("Fitting the ICBM template to the mean")
    mean = read_image(result.mean)
    brains = [read_volume(scan.warped_brain).data for scan in result.scans if scan.warped_brain]
    brain = mean.with_data(np.mean(brains, axis=0) > 0.5)
    tumors = [read_volume(scan.warped_tumor).data for scan in result.scans if scan.warped_tumor]
    tumor = mean.with_data(np.any(tumors, axis=0)) if tumors else None
    matrix = register_template(subtract_black_level(mean, brain), tumor).affine
    if not is_template_fit_plausible(brain, matrix):
        raise InputError(f"{result.mean}: the ICBM template does not fit this brain, so the space icbm is unavailable")
    return matrix
