"""Building a training dataset from a cohort, and training without Nextflow."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from hashlib import sha256
from pathlib import Path

from regpipe.core.progress import report_progress
from regpipe.core.version import compute_source_digest
from regpipe.data.cohort import SessionRecord
from regpipe.data.contrasts import CONTRASTS
from regpipe.data.grouping.groups import build_groups, build_validated_groups
from regpipe.data.methods import METHODS
from regpipe.data.options import CohortOptions, Options
from regpipe.data.quality import log_issues
from regpipe.errors import ImplausibleError, InputError
from regpipe.io.checkpoint import read_initial_weights
from regpipe.io.derivatives import SessionFiles, get_subject_directory
from regpipe.io.outputs import OutputDirectory, write_atomically
from regpipe.io.samplesheet import find_access_error, read_cohort
from regpipe.io.selection import split_selection
from regpipe.io.session import read_session
from regpipe.pipeline.cohort import align_subject, describe_exclusion, log_subject_issues
from regpipe.pipeline.jobs import AlignJob, decode_json, encode_json
from regpipe.pipeline.planning.networks import assign_splits, check_splits_path, plan_networks, write_splits
from regpipe.preprocessing.session import check_requirements, preprocess_sessions
from regpipe.training.config import TrainingConfig
from regpipe.training.datasets.cohort import AlignedGroup, build_cohort_dataset
from regpipe.training.datasets.dataset import Dataset
from regpipe.training.loop import check_resumable


def build_aligned_dataset(
    subjects: Sequence[tuple[AlignJob, Path]], splits: Mapping[str, str], config: TrainingConfig
) -> Dataset:
    """Each aligned training or validation subject comes with the directory that contains its subject directory."""
    training, validation = (
        [
            AlignedGroup(get_subject_directory(root, aligned.subject), group.sessions)
            for aligned, root in subjects
            if splits[aligned.subject] == split
            for group in aligned.groups
        ]
        for split in ("training", "validation")
    )
    fingerprints = frozenset(fingerprint for aligned, _ in subjects for fingerprint in aligned.fingerprints)
    return replace(build_cohort_dataset(training, validation, config), fingerprints=fingerprints)


def prepare_cohort_dataset(options: CohortOptions, config: TrainingConfig, run_directory: Path) -> Dataset:
    """Preprocess all but the test subjects into the cache directory, and write split.csv to `run_directory`."""
    assert options.input
    split_path, cache_directory = run_directory / "split.csv", get_cache_directory(run_directory)
    check_splits_path(split_path)
    try:
        OutputDirectory(cache_directory).check()
    except InputError as error:
        raise InputError(f"{error}; set REGPIPE_CACHE_DIR to a directory for the preprocessed images") from None
    check_requirements(options)
    subjects, issues = read_cohort(options.input, options.surgeries, options.date_order, find_access_error)
    log_issues(issues)
    grouping = build_validated_groups(subjects, options.rules)
    network = plan_networks(options, config, grouping)[config.method]
    splits = assign_splits(grouping, config, options.test_share)

    settings = options.select(
        "models", "tumor_model", "space", "screening", "device", contrasts=config.required_contrasts
    )
    subjects, aligned = [subject for subject in subjects if splits.get(subject.identifier, "test") != "test"], []
    for index, subject in enumerate(subjects):
        report_progress("Preprocessing subjects", index, len(subjects))
        job = AlignJob.from_subject(subject, options.rules, settings)
        records = build_groups([subject], options.rules).records
        aligned.append(_prepare_cached(job, records, METHODS[config.method].is_pairwise, cache_directory))

    dataset = build_aligned_dataset(aligned, splits, config)
    check_resumable(run_directory, dataset, config, read_initial_weights(config.method, network.weights))
    write_splits(split_path, splits)
    return dataset


def get_cache_directory(run_directory: Path) -> Path:
    """Where the subjects' preprocessed images are kept: outside `run_directory`, whose weights users share."""
    return Path(os.environ.get("REGPIPE_CACHE_DIR") or f"{run_directory.resolve()}.cache")


def compute_cache_key(*parts: object) -> str:
    """A cache key for JSON-serializable `parts` under this package's source."""
    return sha256(encode_json([compute_source_digest(), *parts])).hexdigest()[:16]


def _prepare_cached(
    job: AlignJob, records: Sequence[SessionRecord], saves_native_images: bool, cache_directory: Path
) -> tuple[AlignJob, Path]:
    """Preprocess and align a subject, unless that was done for its files as they are now."""
    records = [replace(record, paths=_select_paths(record, job.options)) for record in records]
    paths = [path for record in records for path in record.paths.values()]
    stats = {path: split_selection(path)[0].stat() for path in paths}
    stamps = [(path, stat.st_size, stat.st_mtime_ns) for path, stat in stats.items()]
    root = cache_directory / f"{job.label}-{compute_cache_key(job, stamps, saves_native_images)}"
    if not (manifest_path := root / "subject.json").exists():
        aligned = _prepare_subject(job, records, saves_native_images, get_subject_directory(root, job.subject))
        with write_atomically(manifest_path) as temporary_path:
            temporary_path.write_bytes(encode_json(aligned))
    return decode_json(manifest_path.read_bytes(), AlignJob), root


def _select_paths(record: SessionRecord, options: Options) -> dict[str, Path]:
    """The files that the network or a tumor segmenter reads."""
    segments_tumor = (options.models or options.tumor_model) and "tumor_mask" not in record.paths
    columns = {record.primary_column, "brain_mask", "tumor_mask", *(CONTRASTS if segments_tumor else options.contrasts)}
    return {column: path for column, path in record.paths.items() if column in columns}


def _prepare_subject(
    job: AlignJob, records: Sequence[SessionRecord], saves_native_images: bool, subject_directory: Path
) -> AlignJob:
    sessions, exclusions = [], []
    for record in records:
        try:
            session = read_session(
                record.paths,
                label=record.session,
                required_contrasts=job.options.contrasts,
                primary_column=record.primary_column,
            )
            sessions += preprocess_sessions([session], job.options)
        except ImplausibleError as error:
            exclusions.append(describe_exclusion(error, record.session))
    log_subject_issues(job.subject, exclusions)
    for session in sessions if saves_native_images else ():
        SessionFiles(subject_directory, str(session.label)).save(session)
    return align_subject(job, sessions, exclusions, subject_directory)
