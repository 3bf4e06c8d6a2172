"""Time and peak memory of one training step of a network's last stage, at its paper's size.

python benchmarks/training_step.py vtn --preserve-tumor-volume
"""

import argparse
import resource
import statistics
import time
from collections.abc import Iterable

import numpy as np
import torch

from regpipe.core.affine import build_affine
from regpipe.core.grid import Grid
from regpipe.core.kernels.backend import select_backend
from regpipe.core.resampling import resample_volume
from regpipe.core.threads import limit_threads
from regpipe.core.volume import Volume
from regpipe.data.methods import NETWORKS, PAIRWISE
from regpipe.data.stack import ImageStack
from regpipe.io.icbm import get_cropped_grid
from regpipe.registration.networks.network import build_network
from regpipe.simulation.series import Series
from regpipe.training.config import TrainingConfig
from regpipe.training.datasets.dataset import Sample
from regpipe.training.gradients import build_gradient_function, prepare_sample

SHAPES = {"transmorph": (160, 224, 192), "voxelmorph": (128, 128, 128), "vtn": (128, 128, 128)}
"""Other networks take the thesis's crop."""
CUDA_STEP_COUNT = 11
"""The median is reported, since the first step includes autotuning and graph capture."""


def simulate_full_size_stack(config: TrainingConfig) -> ImageStack:
    """The center of a simulated series, on 1 mm voxels."""
    series = Series(np.random.default_rng(2), 2 if config.method in PAIRWISE else 3)
    coarse, crop = series.with_contrasts(config.required_contrasts), get_cropped_grid()
    shape = SHAPES.get(config.method, crop.shape)
    grid = Grid(shape, crop.affine @ build_affine(shift=np.subtract(crop.shape, shape) // 2))

    def upsample(volumes: Iterable[np.ndarray]) -> np.ndarray:
        return np.stack([resample_volume(Volume(volume, coarse.grid), grid).data for volume in volumes])

    contrasts = {name: dict(enumerate(upsample(images.values()))) for name, images in coarse.secondary_images.items()}
    return ImageStack(
        grid, *map(upsample, (coarse.images, coarse.brain_masks, coarse.tumor_masks)), secondary_images=contrasts
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("method", choices=NETWORKS)
    parser.add_argument("--preserve-tumor-volume", action="store_true")
    parser.add_argument("--pooled", action="store_true", help="as from a sample pool: cuDNN autotuning, CUDA graph")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--threads", type=int)
    options = parser.parse_args()
    with limit_threads(options.threads):
        config = TrainingConfig(options.method, preserve_tumor_volume=options.preserve_tumor_volume)
        stack, device = simulate_full_size_stack(config), select_backend(options.device).device
        network = build_network(config.build_architecture({len(stack.images)}), device)
        network.mixed_precision = device == "cuda"
        network.stages[:-1].requires_grad_(False)
        network.stages[-1].train()
        optimizer = torch.optim.Adam(network.parameters(), fused=True)
        torch.backends.cudnn.benchmark = options.pooled
        compute_gradients = build_gradient_function(network, config, len(network.stages) - 1, options.pooled)
        sample, durations = prepare_sample(network, Sample(stack)), []
        for _ in range(CUDA_STEP_COUNT if device == "cuda" else 1):
            if device == "cuda" and len(durations) == 1:
                torch.cuda.reset_peak_memory_stats()  # autotuning tries workspaces of any size that fits
            start, cpu_start = time.perf_counter(), time.process_time()
            loss = compute_gradients(sample)["loss"]
            optimizer.step()
            loss_value = loss.item()
            durations.append((time.perf_counter() - start, time.process_time() - cpu_start))
    seconds, cpu_seconds = map(statistics.median, zip(*durations, strict=True))
    host_bytes = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    peak_bytes = torch.cuda.max_memory_reserved() if device == "cuda" else host_bytes
    million_weights = sum(weights.numel() for weights in network.stages[-1].parameters()) / 1e6
    print(f"{options.method}, {million_weights:.2f} million weights, on {device}: ", end="")
    print(f"{seconds:.3f} s ({cpu_seconds:.1f} CPU s), {peak_bytes / 1e9:.1f} GB, loss {loss_value:.3f}")


if __name__ == "__main__":
    main()
