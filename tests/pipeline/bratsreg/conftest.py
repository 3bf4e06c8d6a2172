import nibabel as nib
import numpy as np
import pytest
from scipy.ndimage import gaussian_filter

from regpipe.simulation.bratsreg import write_resections


@pytest.fixture(scope="session")
def segmented_case(tmp_path_factory):
    """A textured ellipsoid with a ventricle and a tumor, in files named as BraTS's segmentation cases are."""
    directory, shape = tmp_path_factory.mktemp("anatomy"), (40, 46, 36)
    x, y, z = 3 * (np.indices(shape) - np.reshape(shape, (3, 1, 1, 1)) / 2)
    brain = (x / 52) ** 2 + (y / 62) ** 2 + (z / 46) ** 2 < 1
    ventricle, tumor_mm = (x / 8) ** 2 + (y / 30) ** 2 + (z / 12) ** 2 < 1, np.sqrt((x - 28) ** 2 + y**2 + z**2)
    labels = np.select([tumor_mm < 9, tumor_mm < 16], [4, 2])
    gray = np.tanh(20 * gaussian_filter(np.random.default_rng(0).standard_normal(shape), 1.3))
    levels = {"flair": (0.2, 0.2, 1.8), "t1": (-0.2, 0.2, 0.7), "t1ce": (-0.15, 0.2, 0.8), "t2": (0.3, 3, 2)}
    images = {
        name: 500 * brain * np.select([ventricle, labels > 0], [csf, lesion], 1 + contrast * gray)
        for name, (contrast, csf, lesion) in levels.items()
    }
    for name, data in (images | {"seg": labels}).items():
        nib.save(nib.Nifti1Image(data.astype(np.int16), np.diag([3, 3, 3, 1])), directory / f"BraTS_1_{name}.nii.gz")
    return directory


@pytest.fixture(scope="session")
def resections(segmented_case, tmp_path_factory):
    """Three cases. Tests change only copies of them."""
    directory = tmp_path_factory.mktemp("resections")
    write_resections(directory, 3, 0, [segmented_case], voxel_mm=4)
    return directory
