"""CUDA graphs must be able to capture the conjugate gradient iteration. Tracing checks that without a GPU."""

from dataclasses import replace

import numpy as np
from scipy import ndimage
from torch.fx.experimental.proxy_tensor import make_fx

from regpipe.core.grid import Grid
from regpipe.core.kernels.backend import get_torch_backend, run_iterations
from regpipe.data.stack import ImageStack
from regpipe.registration.similarity.linearization import PyramidLevel
from regpipe.registration.solver.settings import SolverSettings
from regpipe.registration.solver.solve import solve_group


def replay_trace(update, state, count):
    """`make_fx` raises if `update` reads a tensor's value on the host, as a CUDA graph capture does."""
    state = tuple(tensor.clone() for tensor in state)
    return run_iterations(make_fx(update)(*state), state, count)


def test_a_traced_iteration_gives_the_same_fields():
    image = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(25, 30, 21)), 2).astype("f4")
    images = np.stack([image, ndimage.shift(image, (1, -1, 0.5), mode="nearest")]) / image.std()
    tumor_masks = np.zeros(images.shape, bool)
    tumor_masks[:, 8:16, 10:18, 6:14] = True
    stack = ImageStack(Grid(image.shape, np.eye(4)), images, np.ones_like(tumor_masks), tumor_masks)
    settings = SolverSettings(levels=(PyramidLevel(2, 4, 1, 1.0),))
    expected, actual = (
        solve_group(stack, backend, preserve_tumor_volume=True, settings=settings)[0].forward.vectors
        for backend in (get_torch_backend("cpu"), replace(get_torch_backend("cpu"), run_iterations=replay_trace))
    )
    assert abs(expected).mean() > 0.1
    np.testing.assert_array_equal(actual, expected)
