"""Running a command in this process, and inputs that several commands' tests share."""

import nibabel as nib
import numpy as np
from scipy.ndimage import gaussian_filter
from typer.testing import CliRunner

from regpipe.cli.main import app


def invoke_cli(*arguments):
    """Exceptions propagate. The return value is the standard output."""
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def add_random_texture(path, relative_amplitude=1.5):
    """Make a skull-stripped scan fail the consistency check, while it can still be aligned."""
    image = nib.load(path)
    data = image.get_fdata(dtype="f4")
    texture = gaussian_filter(np.random.default_rng(0).standard_normal(data.shape), 4 / image.header.get_zooms()[0])
    textured = data + relative_amplitude * data[data > 0].std() * texture / texture.std()
    nib.save(nib.Nifti1Image(np.where(data > 0, textured.clip(1), 0).astype("f4"), image.affine), path)
