import numpy as np
import pytest
from preprocessing.head_phantom import build_head

from regpipe.core.grid import Grid
from regpipe.core.volume import Volume
from regpipe.preprocessing.template_registration.search import register_template


@pytest.mark.parametrize("degrees", [(8, -5, 10), (30, 0, 0), (0, -30, 0), (-17, 17, -17)])
def test_known_affine_is_recovered(degrees):
    head = build_head(degrees)
    assert head.compute_error_mm(register_template(head.skull_stripped).affine) < 1


@pytest.mark.parametrize("scale", [0.76, 1.02])
def test_template_fits_the_brain_of_a_whole_head_and_not_the_scalp(scale):
    head = build_head(scales=(scale,) * 3)
    assert head.compute_error_mm(register_template(head.image).affine) < 1.5


def test_fit_is_invariant_to_axis_order_and_direction():
    image = build_head().skull_stripped
    to_old_indices = np.array([[0, -1, 0, image.grid.shape[0] - 1], [0, 0, 1, 0], [1, 0, 0, 0], [0, 0, 0, 1]])
    data = np.ascontiguousarray(image.data[::-1].transpose(2, 0, 1))
    fit = register_template(Volume(data, Grid(data.shape, image.grid.affine @ to_old_indices)))
    assert build_head().compute_error_mm(fit.affine) < 1


def test_masked_tumor_does_not_affect_the_fit():
    image, tumor = build_head().skull_stripped, build_head().build_ball((35, 10, 20), 35)
    dark, bright = (
        register_template(image.with_data(np.where(tumor.data, value, image.data)), tumor) for value in (0, 300)
    )
    np.testing.assert_array_equal(dark.affine, bright.affine)
    assert build_head().compute_error_mm(bright.affine) < 1
