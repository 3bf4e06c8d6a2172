"""TRAIN: train one network on the training subjects, into training/<method>/."""

from pathlib import Path
from shutil import copytree, ignore_patterns

from regpipe.core.kernels.backend import select_backend
from regpipe.io.checkpoint import read_initial_weights
from regpipe.pipeline.jobs import AlignJob, TrainJob
from regpipe.pipeline.tasks.work_directory import (
    RESULTS,
    get_staged_paths,
    link_upstream_outputs,
    read_upstream_outputs,
)
from regpipe.pipeline.training import build_aligned_dataset, compute_cache_key
from regpipe.training.loop import RESUME, train_network


@link_upstream_outputs()
def train_method(job: TrainJob) -> None:
    initial = read_initial_weights(job.method, get_staged_paths(job).get("weights"))
    subjects = [(aligned, RESULTS) for aligned, _ in read_upstream_outputs("subjects", AlignJob)]
    dataset = build_aligned_dataset(subjects, job.splits, job.config)
    cache_key = compute_cache_key(job.config, dataset.identity, initial and initial.checksum)
    run_directory = Path(job.run_directory, f"{job.method}-{cache_key}")
    train_network(dataset, job.config, run_directory, select_backend(job.options.device), initial)
    copytree(run_directory, RESULTS / "training" / job.method, ignore=ignore_patterns(RESUME, ".*"))
