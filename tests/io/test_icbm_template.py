import numpy as np
import pytest

from regpipe.core.affine import apply_affine
from regpipe.core.resampling import resample_volume
from regpipe.io import icbm


def test_cropped_grid_has_the_published_shape_and_contains_the_brain():
    grid = icbm.get_cropped_grid()
    assert grid.shape == (176, 224, 176)
    np.testing.assert_array_equal(grid.get_corners()[:, [0, -1]].T, [[-88, -129, -72], [87, 94, 103]])
    mask = icbm.load_brain_mask()
    assert resample_volume(mask, grid).nonzero_ml == mask.nonzero_ml == pytest.approx(1887, abs=1)


@pytest.mark.parametrize(
    ("point", "gray", "white"),
    [((12, 14, 6), 1, 0), ((26, -12, 34), 0, 1), ((8, 6, 18), 0, 0)],
    ids=["caudate", "centrum semiovale", "lateral ventricle"],
)
def test_tissue_maps_match_anatomical_landmarks(point, gray, white):
    voxel = tuple(apply_affine(icbm.load_t1().grid.inverse, point).round().astype(int))
    assert icbm.load_brain_mask().data[voxel]
    assert icbm.load_gray_matter().data[voxel] == pytest.approx(gray, abs=0.25)
    assert icbm.load_white_matter().data[voxel] == pytest.approx(white, abs=0.25)


def test_cached_arrays_are_read_only():
    with pytest.raises(ValueError, match="read-only"):
        icbm.load_t1().data[0] = 1
