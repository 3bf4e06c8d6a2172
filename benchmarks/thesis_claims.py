"""The effect of masking, the second stage and the thesis's variants, on held-out simulated subjects.

    python benchmarks/thesis_claims.py --out runs
    python benchmarks/thesis_claims.py --out runs-1mm --device cuda --spacing 1 --pool-size 200 --patients 100 \\
        --epochs 10 --rows unet "unet, no masking" unet-2stage "unet, 2x steps" "unet, seed 1"

Every row is trained on the same series from the same seed. An interrupted run resumes.
Differences are paired by subject. Their standard errors exclude the variation between training runs, of which the row
"unet, seed 1" gives one draw. errors.csv lists each subject's metrics.
"""

import argparse
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from regpipe.core.displacement import Deformation
from regpipe.core.kernels.backend import select_backend
from regpipe.core.resampling import warp_volume
from regpipe.core.threads import limit_threads, parallel_map
from regpipe.core.velocity import VelocityFields
from regpipe.core.volume import Volume
from regpipe.data.options import Options
from regpipe.data.stack import ImageStack
from regpipe.io.tables import write_table
from regpipe.registration.method import Method, load_method
from regpipe.simulation.series import compute_landmark_errors, simulate_series
from regpipe.training.config import TrainingConfig
from regpipe.training.datasets.dataset import Dataset
from regpipe.training.datasets.pool import build_sample_pool
from regpipe.training.datasets.simulated import build_simulated_dataset
from regpipe.training.loop import train_network

ROWS = {
    "unet": {},
    "unet, no masking": {"masking": False},
    "unet-2stage": {"method": "unet-2stage"},
    "unet, lambda 1.5": {"smoothness": 1.5},
    "unet, lambda 40": {"smoothness": 40.0},
    "unet, CSF Dice": {"csf_dice": 0.1},
    "unet, free tumor": {"free_tumor": True},
    "unet, weighted by change": {"weight_by_change": True},
    "unet, 2x steps": {"epoch_factor": 2},
    "unet, no masking, 2x steps": {"masking": False, "epoch_factor": 2},
    "unet, seed 1": {"seed": 1},
}
CONTROLS = {"unet-2stage": "unet, 2x steps", "unet, no masking, 2x steps": "unet, 2x steps"}
"""Each row is compared with "unet", and with its control of the same total number of steps."""
METRICS = ("near_mm", "far_mm", "jacobian_sd", "folded_percent")

type Subject = tuple[ImageStack, VelocityFields]


def compute_regularity(stack: ImageStack, deformations: list[Deformation]) -> list[float]:
    """The standard deviation of the Jacobian determinant in the brain, and the percentage of it that folds."""
    jacobians = [
        deformation.forward.compute_jacobian().data[
            warp_volume(Volume(brain, stack.grid), deformation.forward, deformation.forward.grid).data
        ]
        for brain, deformation in zip(stack.brain_masks, deformations, strict=True)
    ]
    return [
        np.mean([values.std() for values in jacobians]),
        100 * np.mean([np.mean(values <= 0) for values in jacobians]),
    ]


def simulate_subjects(subject_count: int, spacing: int) -> dict[int, Subject]:
    """The triplets that have tumor masks, by seed."""
    subjects = parallel_map(
        lambda seed: simulate_series(np.random.default_rng(seed), 3, min(spacing, 2)), range(subject_count)
    )
    return {seed: subject for seed, subject in enumerate(subjects) if subject[0].tumor_masks.any()}


def build_dataset(config: TrainingConfig, pool_size: int | None, device: str) -> Dataset:
    if not pool_size:
        return build_simulated_dataset(config, 3)
    start = time.perf_counter()
    source = build_simulated_dataset(replace(config, steps_per_epoch=pool_size), 3)
    pool = build_sample_pool(source, config.steps_per_epoch, device)
    print(f"Simulated {pool_size + len(pool.validation)} series in {time.perf_counter() - start:.1f} s", flush=True)
    return pool


def build_config(base: TrainingConfig, epoch_factor: int = 1, **changes: object) -> TrainingConfig:
    return replace(base, epochs=epoch_factor * base.epochs, **changes)


def evaluate_method(method: Method, subjects: list[Subject]) -> np.ndarray:
    """Return (subjects, METRICS)."""

    def compute_metrics(run: tuple[ImageStack, VelocityFields, list[Deformation]]) -> list[float]:
        errors = compute_landmark_errors(*run)
        return [errors["near"], errors["far"], *compute_regularity(run[0], run[2])]

    return np.array(parallel_map(compute_metrics, [(stack, truth, method.run(stack)) for stack, truth in subjects]))


def print_learning_curves(run_directory: Path) -> None:
    for stage_directory in sorted((run_directory / "tensorboard").iterdir()):
        events = EventAccumulator(str(stage_directory)).Reload()
        for tag in ("training/score", "validation/score"):
            print(f"  {stage_directory.name} {tag}:", *(f"{event.value:.3f}" for event in events.Scalars(tag)))


def format_difference(differences: np.ndarray) -> str:
    return f"{differences.mean():+.3f} \u00b1 {differences.std(ddof=1) / len(differences) ** 0.5:.3f}"


def print_tables(metrics: dict[str, np.ndarray]) -> None:
    subject_count = len(metrics["unregistered"])
    print(f"\n| {subject_count} subjects | near (mm) | far (mm) | Jacobian SD | folded (%) |\n" + "| --- " * 5 + "|")
    for row, values in metrics.items():
        print("| {} | {:.3f} | {:.3f} | {:.3f} | {:.2g} |".format(row, *values.mean(axis=0)))
    print("\n| row | minus | near (mm) | far (mm) | subjects with lower near error |\n" + "| --- " * 5 + "|")
    for row, control in [*((row, "unet") for row in ROWS if row != "unet"), *CONTROLS.items()]:
        if row in metrics and control in metrics:
            near, far = (metrics[row] - metrics[control]).T[:2]
            print(f"| {row} | {control} | {format_difference(near)} | {format_difference(far)} | {(near < 0).sum()} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS)[:4])
    parser.add_argument("--spacing", type=int, default=3)
    parser.add_argument("--epochs", type=int, default=5, help="for each stage")
    parser.add_argument("--steps-per-epoch", type=int, default=200)
    parser.add_argument("--pool-size", type=int, help="train on this many series, kept on the device and augmented")
    parser.add_argument("--patients", type=int, default=30)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--threads", type=int)
    options = parser.parse_args()
    base = TrainingConfig(
        "unet", options.spacing, options.epochs, options.steps_per_epoch, anneal=True, mixed_precision=True
    )

    with limit_threads(options.threads):
        backend = select_backend(options.device)
        dataset = build_dataset(base, options.pool_size, backend.device)
        subjects = simulate_subjects(options.patients, options.spacing)
        metrics = {
            "unregistered": evaluate_method(
                load_method(Options(methods=("affine",), device="cpu")), list(subjects.values())
            )
        }
        for row in options.rows:
            config = build_config(base, **ROWS[row])
            run_directory = options.out / "-".join(row.replace(",", "").split())
            start = time.perf_counter()
            weights = train_network(dataset, config, run_directory, backend)
            training_seconds = time.perf_counter() - start
            method = load_method(
                Options(methods=(config.method,), device=options.device, weights=(weights,), refine=False)
            )
            metrics[row] = evaluate_method(method, list(subjects.values()))
            evaluation_seconds = time.perf_counter() - start - training_seconds
            print(f"{row}: trained in {training_seconds:.1f} s, evaluated in {evaluation_seconds:.1f} s")
            print_learning_curves(run_directory)
            print("  near {:.3f} mm, far {:.3f} mm".format(*metrics[row].mean(axis=0)), flush=True)
            records = [(name, *record) for name in metrics for record in zip(subjects, *metrics[name].T, strict=True)]
            write_table(options.out / "errors.csv", ("row", "subject_seed", *METRICS), records)
        print_tables(metrics)


if __name__ == "__main__":
    main()
