"""Time and memory of each method on one device, from a full-size triplet in memory to its fields.

python benchmarks/device.py --device cuda

"first" includes compiling or loading the kernels that no earlier row has used. "warm" repeats the same triplet. "new
shape" crops it to another grid shape on each call, as a cohort's subjects differ. Both are medians.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from regpipe.core.displacement import Deformation
from regpipe.core.kernels.backend import create_cuda_backend
from regpipe.core.threads import limit_threads
from regpipe.data.options import Options
from regpipe.data.stack import ImageStack
from regpipe.registration.method import load_method
from regpipe.registration.solver.solve import solve_group
from regpipe.simulation.series import compute_landmark_errors, simulate_series

METHODS = {"solver": ("solver", True), "groupnet": ("groupnet", True), "groupnet --no-refine": ("groupnet", False)}


def crop_stack(stack: ImageStack, voxel_count: int) -> ImageStack:
    """Remove the first `voxel_count` voxels of each axis."""
    box = tuple(slice(voxel_count, size) for size in stack.grid.shape)
    arrays = (np.ascontiguousarray(array[:, *box]) for array in (stack.images, stack.brain_masks, stack.tumor_masks))
    return ImageStack(stack.grid.crop(box), *arrays)


def measure_seconds(run: Callable[[ImageStack], list[Deformation]], stack: ImageStack) -> float:
    start = time.perf_counter()
    run(stack)  # the fields come back to the host, so the GPU has finished
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda")
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    uses_cuda = options.device == "cuda"
    with limit_threads(None):
        stack, truth = simulate_series(np.random.default_rng(2), 3, spacing=1)
        runs = {
            title: load_method(Options(methods=(name,), device=options.device, refine=refine)).run
            for title, (name, refine) in METHODS.items()
        }
        if uses_cuda:
            runs["solver, Triton"] = partial(solve_group, backend=create_cuda_backend())
        columns = ["first (s)", "warm (s)", "new shape (s)", "GPU GB", "near (mm)", "far (mm)"]
        print(f"| {torch.cuda.get_device_name() if uses_cuda else 'CPU'}, {stack.grid.shape} | {' | '.join(columns)} |")
        print("| --- " * (1 + len(columns)) + "|")
        for title, run in runs.items():
            if uses_cuda:
                torch.cuda.reset_peak_memory_stats()
            first_seconds = measure_seconds(run, stack)
            warm_seconds = statistics.median(measure_seconds(run, stack) for _ in range(options.repeats))
            cropped = (crop_stack(stack, n + 1) for n in range(options.repeats))
            new_shape_seconds = statistics.median(measure_seconds(run, cropped_stack) for cropped_stack in cropped)
            memory = f"{torch.cuda.max_memory_allocated() / 1e9:.1f}" if uses_cuda else ""
            near, far = compute_landmark_errors(stack, truth, run(stack)).values()
            timings = f"{first_seconds:.2f} | {warm_seconds:.3f} | {new_shape_seconds:.3f}"
            print(f"| {title} | {timings} | {memory} | {near:.2f} | {far:.2f} |")


if __name__ == "__main__":
    main()
