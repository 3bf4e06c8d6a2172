import numpy as np
import pytest
import torch
from scipy.ndimage import gaussian_filter
from torch.utils._python_dispatch import TorchDispatchMode

from regpipe.core.grid import Grid
from regpipe.data.architecture import Architecture
from regpipe.data.stack import ImageStack
from regpipe.registration.networks.network import build_network
from regpipe.training.config import TrainingConfig
from regpipe.training.datasets.dataset import Sample
from regpipe.training.gradients import build_gradient_function, prepare_sample
from regpipe.training.losses.selection import compute_loss_terms


def build_random_network(device):
    """The output layers get large weights, so that the velocities are not negligible."""
    torch.manual_seed(0)
    network = build_network(Architecture("unet-2stage", 3, 1), "cpu")
    for layers in network.stages:
        torch.nn.init.normal_(layers.head.weight, std=0.02)
        for layer in (*layers.down, *layers.up):
            torch.nn.init.normal_(layer.bias, std=0.1)
    return network.to(device)


def build_sample(seed):
    images = 10 * gaussian_filter(np.random.default_rng(seed).normal(size=(3, 34, 41, 27)), (0, 2, 2, 2)).astype("f4")
    return Sample(ImageStack(Grid(images.shape[1:], np.eye(4)), images, images > -1.5, images > 1))


def flatten_gradients(module):
    return torch.cat([parameter.grad.flatten() for parameter in module.parameters()]).cpu()


def test_the_cuda_layout_computes_the_same_velocities_and_gradients():
    layers, results = build_random_network("cpu").stages[1], []
    images = torch.as_tensor(build_sample(0).stack.images[None])
    for use_cuda_layout in (False, True):
        layers.zero_grad()
        velocities = layers.compute_velocities(images, use_cuda_layout)
        velocities.square().mean().backward()
        results.append((velocities.detach(), flatten_gradients(layers)))
    for expected, actual in zip(*results, strict=True):
        assert (actual - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
@pytest.mark.parametrize("allow_graph", [False, True])
@pytest.mark.parametrize("stage", [0, 1])
def test_cuda_gradients_match_the_cpu_without_synchronizing(stage, allow_graph):
    config = TrainingConfig(csf_dice=0.1, free_tumor=True)
    networks = [build_random_network(device) for device in ("cpu", "cuda")]
    for network in networks:
        network.stages[1 - stage].requires_grad_(False)
    on_cpu, on_cuda = (build_gradient_function(network, config, stage, allow_graph) for network in networks)
    on_cuda(prepare_sample(networks[1], build_sample(0)))
    for seed in (1, 2):
        torch.cuda.set_sync_debug_mode("error")
        try:
            terms = on_cuda(prepare_sample(networks[1], build_sample(seed)))
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert terms["loss"].item() == pytest.approx(on_cpu(build_sample(seed))["loss"].item(), abs=2e-3)
        expected, actual = (flatten_gradients(network.stages[stage]) for network in networks)
        assert (actual - expected).norm() < 0.05 * expected.norm()  # cuDNN convolves in TF32
        for network in networks:  # a replay must read the current weights
            network.stages[stage].head.weight.data.mul_(0.5)


@pytest.mark.parametrize("stage", [0, 1])
def test_a_repeated_step_neither_uploads_arrays_nor_reads_values(stage):
    """Either would break the capture of a CUDA graph, and this detects both without a GPU."""
    network, config, operator_names = build_random_network("cpu"), TrainingConfig(csf_dice=0.1, free_tumor=True), set()

    class OperatorRecorder(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            operator_names.add(operator.overloadpacket.__name__)
            return operator(*args, **kwargs or {})

    first_sample, second_sample = (prepare_sample(network, build_sample(seed)) for seed in (0, 1))
    compute_loss_terms(network, first_sample, config, stage)
    with OperatorRecorder():
        compute_loss_terms(network, second_sample, config, stage)["loss"].backward()
    assert "grid_sampler_3d_backward" in operator_names
    assert not operator_names & {"lift_fresh", "_local_scalar_dense", "nonzero", "index"}
