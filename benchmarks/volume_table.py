"""Table 1 of the volume-preserving paper on simulated pairs, with the other backbones and the solver.

    python benchmarks/volume_table.py --out runs

A backbone is trained once without preservation, and is then the first stage of its other rows. An interrupted run
resumes.
"""

import argparse
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import count, islice, repeat
from pathlib import Path
from typing import get_args

import numpy as np

from regpipe.comparison.metrics.group import compute_group_metrics
from regpipe.core.kernels.backend import select_backend
from regpipe.core.threads import limit_threads
from regpipe.core.volume import Volume
from regpipe.data.architecture import NetworkSize, SoftMask
from regpipe.data.options import Options
from regpipe.data.registration import RegisteredScan, Registration
from regpipe.data.session import Session
from regpipe.data.stack import ImageStack
from regpipe.io.checkpoint import read_checkpoint
from regpipe.registration.method import Method, load_method
from regpipe.simulation.series import Series, compute_landmark_errors
from regpipe.training.config import TrainingConfig
from regpipe.training.datasets.pairs import build_pair_dataset
from regpipe.training.loop import train_network

TINY_LEARNING_RATES = {"voxelmorph": 3e-3, "transmorph": 3e-3, "vtn": 1e-3}
VARIANTS = {mask: {"soft_mask": mask} for mask in get_args(SoftMask)} | {"sigmoid, weight 0.1": {"volume_weight": 0.1}}
MIN_CHANGED_STSR = 1.5
VALIDATION_PAIR_COUNT = 6
TRAINING_SEED, TEST_SEED = 1, 3
TISSUE_NAMES = {1: "CSF", 2: "GM", 3: "WM"}


def simulate_training_pair(index: int, spacing: int) -> ImageStack:
    return Series(np.random.default_rng([index, TRAINING_SEED]), 2, min(spacing, 2)).stack


def simulate_test_pairs(spacing: int) -> Iterator[tuple[Series, list[Session]]]:
    """Pairs with tumor masks, whose tumor grows from the first session to the second."""
    for index in count():
        series = Series(np.random.default_rng([index, TEST_SEED]), 2, min(spacing, 2))
        if series.stack.tumor_masks[1].any() and series.stages[0] < series.stages[1]:
            yield series, [build_session(series, 0), build_session(series, 1)]


def build_session(series: Series, index: int) -> Session:
    stack = series.stack
    arrays = (stack.images[index], stack.brain_masks[index], stack.tumor_masks[index], series.get_tissue_labels(index))
    return Session(str(index), *(Volume(array, stack.grid) for array in arrays), tissue_names=TISSUE_NAMES)


def score_method(method: Method, series: Series, sessions: list[Session]) -> list[float]:
    """Dice, the landmark errors near the tumor and far from it, and STSR."""
    stack = series.stack
    deformations = method.run(stack)
    scans = list(map(partial(RegisteredScan, stack.grid), sessions, repeat(np.eye(4)), deformations))
    registration = Registration("", {}, 0, scans)
    metrics = {metric.label or metric.metric: metric.value for metric in compute_group_metrics(registration)}
    dice = np.mean([metrics[tissue] for tissue in TISSUE_NAMES.values()])
    return [dice, *compute_landmark_errors(stack, series.truth, deformations).values(), metrics["stsr"] or np.inf]


def train_methods(arguments: argparse.Namespace) -> Iterator[tuple[str, str, Method]]:
    """Yield (title, kind of volume preservation, method): each method without preservation, and then with it."""

    def load_variant(name: str, *weights: Path, preserves_volume: bool = False) -> Method:
        options = Options(methods=(name,), weights=weights, refine=not weights, device=arguments.device)
        return load_method(replace(options, preserve_tumor_volume=preserves_volume))

    yield "unregistered", "none", load_variant("affine")
    yield "solver", "none", load_variant("solver")
    yield "solver", "supplied masks", load_variant("solver", preserves_volume=True)

    base_config = TrainingConfig("vtn", arguments.spacing, 1, arguments.steps, size=arguments.size, anneal=True)
    base_config = replace(
        base_config, mixed_precision=True, contrasts="flair", inception=False, similarity="correlation"
    )
    pair_count, description = arguments.pairs + VALIDATION_PAIR_COUNT, f"{arguments.pairs} simulated pairs"
    pairs = [partial(simulate_training_pair, index, arguments.spacing) for index in range(pair_count)]
    splits = pairs[VALIDATION_PAIR_COUNT:], pairs[:VALIDATION_PAIR_COUNT]
    dataset = build_pair_dataset(*splits, base_config, description, description, mirror=True)
    short_dataset = replace(dataset, epoch=lambda rng: dataset.epoch(rng)[: arguments.second_steps])
    backend = select_backend(arguments.device)
    for name in arguments.networks:
        learning_rate = TINY_LEARNING_RATES[name] if arguments.size == "tiny" else None
        config = replace(base_config, method=name, learning_rate=learning_rate)
        first_stage_path = train_network(dataset, config, arguments.out / name / "none", backend)
        yield name, "none", load_variant(name, first_stage_path)
        config = replace(config, preserve_tumor_volume=True, steps_per_epoch=arguments.second_steps)
        for variant in VARIANTS if name == "vtn" else ["sigmoid"]:
            directory = arguments.out / name / variant.replace(",", "").replace(" ", "-")
            variant_config, first_stage = replace(config, **VARIANTS[variant]), read_checkpoint(first_stage_path)
            weights_path = train_network(short_dataset, variant_config, directory, backend, first_stage)
            yield name, variant, load_variant(name, weights_path, preserves_volume=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--networks", nargs="*", choices=TINY_LEARNING_RATES, default=list(TINY_LEARNING_RATES))
    parser.add_argument("--size", choices=get_args(NetworkSize), default="tiny")
    parser.add_argument("--spacing", type=int, default=6)
    parser.add_argument("--steps", type=int, default=1500, help="of a first stage")
    parser.add_argument("--second-steps", type=int, default=300, help="of a second stage, and at most --steps")
    parser.add_argument("--pairs", type=int, default=100, help="to train on")
    parser.add_argument("--patients", type=int, default=10, help="to test on")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--threads", type=int)
    arguments = parser.parse_args()
    with limit_threads(arguments.threads):
        cases = list(islice(simulate_test_pairs(arguments.spacing), arguments.patients))
        print("| Method | Preservation | Dice | Near (mm) | Far (mm) | STSR | Largest | Pairs |")
        print("| --- " * 8 + "|")
        for name, preservation, method in train_methods(arguments):
            dice, near, far, stsr = np.transpose([score_method(method, *case) for case in cases])
            if preservation == "none":
                is_changed = (stsr > MIN_CHANGED_STSR) | (name == "unregistered")
            ratios = f"{stsr[is_changed].mean():.2f} | {stsr[is_changed].max():.2f}" if is_changed.any() else " | "
            means = f"{dice.mean():.3f} | {near.mean():.2f} | {far.mean():.2f}"
            print(f"| {name} | {preservation} | {means} | {ratios} | {is_changed.sum()} |", flush=True)


if __name__ == "__main__":
    main()
