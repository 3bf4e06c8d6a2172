"""Each torch and Triton kernel against its numba implementation: on the CPU, and on CUDA if there is a GPU."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from regpipe.core.affine import build_affine
from regpipe.core.kernels import cpu

seeds, shapes = st.integers(0, 10**6), st.tuples(*[st.integers(3, 14)] * 3)
on_triton_interpreter = pytest.mark.parametrize("tensor_backend", ["triton-cpu"], indirect=True)


def draw_normal(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape).astype("f4")


def assert_matches_numba(backend, kernel, *arguments):
    def to_device(argument):
        if isinstance(argument, list):
            return [backend.to_device(matrix) for matrix in argument]
        return backend.to_device(argument) if getattr(argument, "dtype", None) == np.float32 else argument

    expected = getattr(cpu, kernel)(*arguments)
    actual = backend.to_host(getattr(backend.kernels, kernel)(*map(to_device, arguments)))
    np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-3)
    return expected


@given(seed=seeds, shape=shapes)
def test_sample_points(tensor_backend, seed, shape):
    volumes, positions = draw_normal(seed, 2, *shape), 5 + 5 * draw_normal(seed + 1, 3, 4, 30)
    values = assert_matches_numba(tensor_backend, "sample_points", volumes, positions)
    expected = ndimage.map_coordinates(volumes[1], positions, order=1, mode="nearest")
    np.testing.assert_allclose(values[1], expected, atol=1e-4)


@given(seed=seeds, shape=shapes)
def test_square_displacements(tensor_backend, seed, shape):
    displacements = 0.5 * draw_normal(seed, 2, 3, *shape)
    out = assert_matches_numba(tensor_backend, "square_displacements", displacements, 2)
    expected = displacements[1]
    for _ in range(2):
        positions = np.indices(shape) + expected
        expected = expected + [ndimage.map_coordinates(axis, positions, order=1, mode="nearest") for axis in expected]
    np.testing.assert_allclose(out[1], expected, atol=1e-4)


@given(seed=seeds, shape=shapes)
def test_warp_array(tensor_backend, seed, shape):
    positions = 3 * np.indices((4, 5, 6), "f4") + draw_normal(seed, 3, 4, 5, 6)
    to_control = build_affine((0.3, 0.5, 0.25), (0, 0.2, 0.1))
    assert_matches_numba(
        tensor_backend, "warp_array", draw_normal(seed + 1, *shape), positions, to_control, (9, 8, 17), np.nan
    )


@given(seed=seeds, shape=shapes)
def test_apply_stencil(tensor_backend, seed, shape):
    volumes, scale = draw_normal(seed, 2, 3, *shape), draw_normal(seed + 1, *shape)
    out = assert_matches_numba(tensor_backend, "apply_stencil", volumes, 0.5, -2.0, scale)
    expected = scale * (0.5 * volumes[1, 2] - 2 * ndimage.laplace(volumes[1, 2], mode="nearest"))
    np.testing.assert_allclose(out[1, 2], expected, atol=1e-4)


@pytest.mark.parametrize("shape", [(5, 6, 7), (70, 81, 9)])
def test_apply_separable(tensor_backend, shape):
    volumes = draw_normal(0, 2, *shape)
    matrices = [np.triu(np.tril(draw_normal(size, size + 3, size), 4), -4) for size in shape]
    out = assert_matches_numba(tensor_backend, "apply_separable", volumes, matrices)
    np.testing.assert_allclose(out, np.einsum("nabc,ia,jb,kc->nijk", volumes, *matrices, optimize=True), atol=1e-3)


@given(seed=seeds, shape=shapes, scan_count=st.integers(2, 5), stride=st.integers(1, 4))
def test_accumulate_data_terms(tensor_backend, seed, shape, scan_count, stride):
    warped = draw_normal(seed, scan_count, *shape)
    warped[warped > 2] = np.nan
    assert_matches_numba(
        tensor_backend,
        "accumulate_data_terms",
        warped,
        2.0,
        stride,
        tuple(-(-(size - 1) // stride) + 1 for size in shape),
    )


def test_data_terms_of_two_shifted_ramps_match_the_closed_form():
    ramp = 0.5 * np.indices((9, 13, 17), "f4")[1]
    sums = cpu.accumulate_data_terms(np.stack([ramp + 0.1, ramp - 0.1]), 1e9, 4, (3, 4, 5))[:, 1, 1, 2] / 4**3
    gradient = 0.1 * 0.5
    np.testing.assert_allclose(
        sums, [0, gradient, 0, 0, -gradient, 0, 0.25, 0.25, 0, 0.5, 0, 0, 0, 0, 0.02, 1], atol=1e-5
    )


@on_triton_interpreter
@pytest.mark.parametrize(
    "kernel", ["sample_points", "square_displacements", "warp_array", "apply_stencil", "accumulate_data_terms"]
)
def test_triton_kernels_in_the_interpreter(tensor_backend, kernel):
    """One input each, which spans two thread blocks: the interpreter is too slow for generated examples."""
    volumes, positions = draw_normal(0, 3, 5, 9, 7), 3 * np.indices((3, 4, 4), "f4") + draw_normal(1, 3, 3, 4, 4)
    arguments = {
        "sample_points": (volumes[:2], 3 + 3 * draw_normal(2, 3, 9, 30)),
        "square_displacements": (np.stack([volumes, -volumes / 2]), 1),
        "warp_array": (volumes[0], positions, build_affine((0.3, 0.5, 0.25), (0, 0.2, 0.1)), (6, 5, 11), np.nan),
        "apply_stencil": (volumes[:2], 0.5, -2.0, volumes[2]),
        "accumulate_data_terms": (np.where(volumes > 1.7, np.nan, volumes), 2.0, 2, (3, 5, 4)),
    }
    expected = assert_matches_numba(tensor_backend, kernel, *arguments[kernel])
    assert np.nanmax(abs(expected)) > 1


@on_triton_interpreter
def test_triton_kernels_reject_tensors_that_require_gradients(tensor_backend):
    volumes = tensor_backend.to_device(draw_normal(0, 1, 3, 4, 5)).requires_grad_()
    with pytest.raises(ValueError, match="requires_grad"):
        tensor_backend.kernels.sample_points(volumes, tensor_backend.build_index_grid((2, 2, 2)))


@pytest.mark.parametrize("iteration_count", [0, 1, 7])
def test_run_iterations_gives_matrix_powers_and_preserves_its_input(tensor_backend, iteration_count):
    matrix, initial = draw_normal(0, 5, 5) / 2, draw_normal(1, 5, 3)
    operator = tensor_backend.to_device(matrix)
    state = tensor_backend.to_device(initial.copy()), tensor_backend.to_device(0)
    vectors, counter = tensor_backend.run_iterations(lambda x, index: (operator @ x, index + 1), state, iteration_count)
    np.testing.assert_allclose(
        tensor_backend.to_host(vectors), np.linalg.matrix_power(matrix, iteration_count) @ initial, atol=1e-4
    )
    np.testing.assert_array_equal(tensor_backend.to_host(state[0]), initial)
    assert counter == iteration_count
