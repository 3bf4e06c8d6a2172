import numpy as np
import phantom
import pytest
import torch

import regpipe
from regpipe.core.grid import Grid
from regpipe.data.architecture import Architecture
from regpipe.data.methods import METHODS
from regpipe.data.stack import ImageStack
from regpipe.io.checkpoint import read_checkpoint
from regpipe.registration.networks.network import build_network
from regpipe.simulation.series import simulate_series

SHIPPED_PATH = METHODS["groupnet"].shipped_weights_path


@pytest.fixture(scope="module")
def series():
    return simulate_series(np.random.default_rng(2), 3)


@pytest.mark.parametrize(
    ("method", "widths"),
    [("unet", [10, 20, 40, 80, 160, 80, 40, 20, 10, 9]), ("unet-2stage", [40, 80, 160, 80, 40, 9])],
)
def test_unets_have_the_thesis_widths_and_accept_any_shape(method, widths):
    network = build_network(Architecture(method, 3, 1), "cpu")
    assert [
        module.out_channels for module in network.stages[0].modules() if isinstance(module, torch.nn.Conv3d)
    ] == widths
    images = np.random.default_rng(0).normal(size=(3, 33, 41, 25)).astype("f4")
    (velocities,) = network(ImageStack(Grid(images.shape[1:], np.eye(4)), images, images > -9, images > 9))
    assert velocities.values.shape == (3, 3, 17, 21, 13)
    assert velocities.values.sum(0).abs().max() < 1e-3 * velocities.values.abs().max()


def test_groupnet_is_permutation_equivariant_on_each_device(series, torch_device):
    checkpoint, (stack, _), order = read_checkpoint(SHIPPED_PATH), series, [2, 0, 1]
    shuffled = ImageStack(stack.grid, stack.images[order], stack.brain_masks[order], stack.tumor_masks[order])
    with torch.no_grad():
        expected = build_network(checkpoint.architecture, "cpu", checkpoint.arrays)(stack)[-1].values[order]
        actual = build_network(checkpoint.architecture, torch_device.device, checkpoint.arrays)(shuffled)[-1].values
    assert (actual.cpu() - expected).abs().mean() < 0.01 * expected.abs().mean()


@pytest.mark.parametrize(
    ("scan_count", "refine", "max_error_fraction"), [(2, False, 0.5), (7, False, 0.5), (3, True, 0.12)]
)
def test_shipped_weights_generalize_to_the_phantom(scan_count, refine, max_error_fraction):
    scans = phantom.simulate_series(scan_count)
    before = regpipe.register(**phantom.build_inputs(scans), method="affine")
    after = regpipe.register(**phantom.build_inputs(scans), method="groupnet", refine=refine)
    assert phantom.compute_landmark_error(after, scans) < max_error_fraction * phantom.compute_landmark_error(
        before, scans
    )
