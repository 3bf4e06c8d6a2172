"""The training loop. An interrupted run resumes from its last checkpoint; on a CPU, to identical weights."""

import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import torch
from torch.optim.lr_scheduler import CosineAnnealingLR, ReduceLROnPlateau
from torch.utils.tensorboard import SummaryWriter

from regpipe.core.kernels.backend import Backend
from regpipe.core.progress import logger, report_progress
from regpipe.errors import InputError
from regpipe.io.checkpoint import Checkpoint, check_initial_weights, read_checkpoint
from regpipe.registration.networks.network import build_network, copy_to_arrays
from regpipe.training.config import TrainingConfig
from regpipe.training.datasets.dataset import Dataset, Sample
from regpipe.training.datasets.loader import EpochSeed, SampleLoader
from regpipe.training.gradients import GradientFunction, build_gradient_function, prepare_sample
from regpipe.training.losses.common import LossTerms
from regpipe.training.losses.selection import compute_loss_terms

WEIGHTS, RESUME = "weights.safetensors", "resume.safetensors"
_CHECKPOINT_INTERVAL_STEPS = 100
_PLATEAU_FACTOR = 0.5
_MIN_IMPROVEMENT = 1e-4


@dataclass
class _Progress:
    """The state of a run, stored by field name. `step` is reset with each epoch, and the others with each stage.

    `slowdown` is the plateau scheduler's factor on the initial learning rate.
    """

    stage: int = 0
    epoch: int = 0
    step: int = 0
    best_score: float = math.inf
    epochs_without_gain: int = 0
    slowdown: float = 1.0


def train_network(
    dataset: Dataset, config: TrainingConfig, directory: Path, backend: Backend, start: Checkpoint | None = None
) -> Path:
    """Train into `directory` from `start` or from scratch, and return the path of the best weights by validation.

    With `preserve_tumor_volume`, `start` may be a one-stage network, which becomes the frozen first stage.
    """
    with torch.backends.cudnn.flags(enabled=True, benchmark=dataset.has_fixed_shape):
        run = _TrainingRun(dataset, config, directory, backend.device, start)
        while run.progress.stage < len(run.network.stages):
            run.train_stage()
        validation = run.compute_validation_terms(len(run.network.stages) - 1)
    metadata: dict[str, object] = {"recipe": asdict(config), "data": dataset.description, "validation": validation}
    metadata["fingerprints"] = sorted(dataset.fingerprints.union((start and start.training_fingerprints) or ()))
    Checkpoint(run.network.architecture, copy_to_arrays(run.network.state_dict()), metadata).write(directory / WEIGHTS)
    return directory / WEIGHTS


def check_resumable(
    directory: Path, dataset: Dataset, config: TrainingConfig, start: Checkpoint | None
) -> Checkpoint | None:
    """Return the last checkpoint in `directory`, if any. Reject one whose config, data or initial weights differ."""
    if start:
        check_initial_weights(start.architecture, config.build_architecture(dataset.group_sizes))
    if not (directory / RESUME).exists():
        if (directory / WEIGHTS).exists():
            raise InputError(f"{directory / WEIGHTS}: would be overwritten; choose another output directory")
        return None
    checkpoint = read_checkpoint(directory / RESUME)
    stored = checkpoint.metadata.get("run", {})
    current = _describe_run(dataset, config, start)
    if names := ", ".join(name for name, value in current.items() if stored.get(name) != value):
        raise InputError(f"{directory}: holds a run with other {names}; choose another output directory")
    return checkpoint


def _describe_run(dataset: Dataset, config: TrainingConfig, start: Checkpoint | None) -> dict[str, object]:
    return {**asdict(config), "data": dataset.identity, "weights": start and start.checksum}


class _TrainingRun:
    def __init__(
        self, dataset: Dataset, config: TrainingConfig, directory: Path, device: str, start: Checkpoint | None
    ) -> None:
        self.dataset, self.config, self.directory = dataset, config, directory
        self.loader = SampleLoader(dataset, device)
        checkpoint = check_resumable(directory, dataset, config, start)
        architecture = config.build_architecture(dataset.group_sizes)
        self.identity = _describe_run(dataset, config, start)
        self.is_fine_tuning = bool(start and start.architecture == architecture)
        torch.manual_seed(config.seed)
        self.network = build_network(architecture, device, start.arrays if start and self.is_fine_tuning else None)
        self.network.mixed_precision = device == "cuda" if config.mixed_precision is None else config.mixed_precision
        self.optimizer = torch.optim.Adam(self.network.parameters(), config.initial_learning_rate, fused=True)
        self.progress, self.best_arrays = _Progress(), copy_to_arrays(self.network.state_dict())
        if checkpoint:
            self._restore_checkpoint(checkpoint)
        elif self.is_fine_tuning:
            self._start_stage(0)
        elif start:
            self.network.load_arrays(self.best_arrays | start.arrays)
            self._start_stage(1)

    def train_stage(self) -> None:
        progress, config = self.progress, self.config
        for index, layers in enumerate(self.network.stages):
            layers.requires_grad_(index == progress.stage)
        self.scheduler = self._restore_scheduler()
        # Unless the samples are cached, loading limits the step rate and a CUDA graph gains nothing.
        allow_graph = self.dataset.has_fixed_shape and self.dataset.is_cached
        compute_gradients = build_gradient_function(self.network, config, progress.stage, allow_graph)
        log_directory = self.directory / "tensorboard" / f"stage{progress.stage + 1}"
        with SummaryWriter(log_directory, purge_step=progress.epoch) as writer:
            while progress.epoch < config.epochs:
                self._train_epoch(compute_gradients, writer)
                validation = self.compute_validation_terms(progress.stage)
                logger.info("Validation score %.4f (lower is better)", validation["score"])
                for name, value in validation.items():
                    writer.add_scalar(f"validation/{name}", value, progress.epoch)
                self._update_scheduler(validation["score"])
                progress.epoch, progress.step = progress.epoch + 1, 0
                writer.flush()
                self._save_checkpoint()
        self.network.load_arrays(self.best_arrays)
        self.optimizer.state.clear()
        self._start_stage(progress.stage + 1)
        self._save_checkpoint()

    @torch.no_grad()
    def compute_validation_terms(self, stage: int) -> dict[str, float]:
        self.network.eval()
        samples = self._load_samples(None)
        return _average_terms([compute_loss_terms(self.network, sample, self.config, stage) for sample in samples])

    def _start_stage(self, stage: int) -> None:
        self.progress = _Progress(stage)
        if stage == len(self.network.stages):
            return
        if self.is_fine_tuning:  # the initial weights are kept unless training improves on them
            self.progress.best_score = self.compute_validation_terms(stage)["score"]
        else:
            self.network.initialize_stage(stage)
        self.best_arrays = copy_to_arrays(self.network.state_dict())

    def _train_epoch(self, compute_gradients: GradientFunction, writer: SummaryWriter) -> None:
        progress, config = self.progress, self.config
        seed = (config.seed, progress.stage, progress.epoch)
        step_count = self.loader.count_samples(seed)
        title, step_terms = f"Training stage {progress.stage + 1}, epoch {progress.epoch + 1} of {config.epochs}", []
        report_progress(title, 0, step_count)
        self.network.stages[progress.stage].train()
        for sample in self._load_samples(seed, progress.step):
            learning_rate = self.optimizer.param_groups[0]["lr"]
            torch.manual_seed(hash((*seed, progress.step)))  # makes dropout reproducible after resuming
            step_terms.append(compute_gradients(sample))
            self.optimizer.step()
            if isinstance(self.scheduler, CosineAnnealingLR):
                self.scheduler.step()
            progress.step += 1
            report_progress(title, progress.step, step_count)
            if progress.step % _CHECKPOINT_INTERVAL_STEPS == 0 and progress.step < step_count:
                self._save_checkpoint()
        for name, value in {**_average_terms(step_terms), "learning_rate": learning_rate}.items():
            writer.add_scalar(f"training/{name}", value, progress.epoch)

    def _restore_scheduler(self) -> CosineAnnealingLR | ReduceLROnPlateau:
        """Build the current stage's scheduler, in the state that `self.progress` records."""
        progress, config, parameter_group = self.progress, self.config, self.optimizer.param_groups[0]
        if not config.anneal:
            parameter_group["lr"] = config.initial_learning_rate * progress.slowdown
            plateau = ReduceLROnPlateau(
                self.optimizer,
                factor=_PLATEAU_FACTOR,
                patience=config.patience - 1,
                threshold=_MIN_IMPROVEMENT,
                threshold_mode="abs",
                eps=0,
            )
            plateau.num_bad_epochs = progress.epochs_without_gain
            return plateau
        parameter_group["lr"] = config.initial_learning_rate
        step_count = self.loader.count_samples((config.seed, progress.stage, progress.epoch))
        scheduler = CosineAnnealingLR(self.optimizer, config.epochs * step_count)
        # The schedule is recursive, so only a replay rounds as an uninterrupted run does. torch warns unless the
        # optimizer has stepped first, which changes nothing without gradients.
        self.optimizer.zero_grad()
        self.optimizer.step()
        for _ in range(progress.epoch * step_count + progress.step):
            scheduler.step()
        return scheduler

    def _update_scheduler(self, score: float) -> None:
        """Halve the learning rate after `patience` epochs without improvement, and keep the best weights."""
        progress = self.progress
        if isinstance(self.scheduler, ReduceLROnPlateau):
            self.scheduler.best = progress.best_score  # the scheduler's own ignores improvements below its threshold
            self.scheduler.step(score)
            progress.epochs_without_gain = self.scheduler.num_bad_epochs
            if self.optimizer.param_groups[0]["lr"] < self.config.initial_learning_rate * progress.slowdown:
                progress.slowdown *= _PLATEAU_FACTOR
        if score < progress.best_score:
            progress.best_score, self.best_arrays = score, copy_to_arrays(self.network.state_dict())

    def _load_samples(self, seed: EpochSeed, start_index: int = 0) -> Iterator[Sample]:
        return (prepare_sample(self.network, sample) for sample in self.loader.load_samples(seed, start_index))

    def _save_checkpoint(self) -> None:
        arrays = {f"network/{name}": array for name, array in copy_to_arrays(self.network.state_dict()).items()}
        if not all(np.isfinite(array).all() for array in arrays.values()):
            raise RuntimeError(f"{self.directory}: stage {self.progress.stage + 1} diverged to non-finite weights")
        arrays |= {f"best/{name}": array for name, array in self.best_arrays.items()}
        for index, state in self.optimizer.state_dict()["state"].items():
            arrays |= {f"{index}/{name}": array for name, array in copy_to_arrays(state).items()}
        metadata = {"run": self.identity, "at": asdict(self.progress)}
        Checkpoint(self.network.architecture, arrays, metadata).write(self.directory / RESUME)

    def _restore_checkpoint(self, checkpoint: Checkpoint) -> None:
        sections: dict[str, dict[str, np.ndarray]] = {}
        for key, array in checkpoint.arrays.items():
            prefix, name = key.split("/")
            sections.setdefault(prefix, {})[name] = array
        self.network.load_arrays(sections.pop("network"))
        self.progress, self.best_arrays = _Progress(**checkpoint.metadata["at"]), sections.pop("best")
        state = {int(index): {key: torch.tensor(arrays[key]) for key in arrays} for index, arrays in sections.items()}
        for index, parameter in enumerate(self.network.parameters()):  # fused Adam assumes their memory layout
            for name in ("exp_avg", "exp_avg_sq") if index in state else ():
                state[index][name] = torch.empty_like(parameter).copy_(state[index][name])
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": state})
        logger.info("Resuming from %s", self.directory / RESUME)


def _average_terms(step_terms: list[LossTerms]) -> dict[str, float]:
    return {name: float(torch.stack([terms[name] for terms in step_terms]).mean()) for name in step_terms[0]}
