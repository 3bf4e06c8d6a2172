"""Samples from a cohort of preprocessed and aligned subjects."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from hashlib import sha256
from pathlib import Path

import numpy as np

from regpipe.core.volume import find_bounding_box
from regpipe.data.architecture import Architecture
from regpipe.data.methods import PAIRWISE
from regpipe.data.stack import MARGIN_MM, ImageStack
from regpipe.errors import InputError
from regpipe.io.derivatives import SessionFiles, load_alignment
from regpipe.registration.stack import align_by_headers, build_image_stack
from regpipe.training.config import TrainingConfig
from regpipe.training.datasets.dataset import MAX_VALIDATION_COUNT, Dataset, Sample, SampleSource, draw_shuffled
from regpipe.training.datasets.pairs import build_pair_dataset

_GZIP_TRAILER_BYTES = 8


@dataclass(frozen=True)
class AlignedGroup:
    """Session labels in a subject directory that `save_alignment` wrote."""

    directory: Path
    sessions: Sequence[str]


def build_cohort_dataset(
    training: Sequence[AlignedGroup], validation: Sequence[AlignedGroup], config: TrainingConfig
) -> Dataset:
    if not training or not validation:
        raise InputError(f"no {'validation' if training else 'training'} subject could be preprocessed")

    group_sizes = {len(group.sessions) for group in (*training, *validation)}
    description = f"{len(training)} groups of {len({group.directory for group in training})} patients"
    architecture = config.build_architecture(group_sizes)
    identity = _compute_checksum(training) + _compute_checksum(validation)
    if architecture.method in PAIRWISE:
        pairs = [[partial(_load_pair, group, architecture) for group in split] for split in (training, validation)]
        return build_pair_dataset(pairs[0], pairs[1], config, description, identity)

    validation_count = min(len(validation), MAX_VALIDATION_COUNT)
    validation_samples = _draw_samples(validation, validation_count, np.random.default_rng(config.seed))
    list_epoch = partial(_draw_samples, training, config.steps_per_epoch or len(training))
    return Dataset(list_epoch, validation_samples, group_sizes, description, identity)


def _draw_samples(groups: Sequence[AlignedGroup], sample_count: int, rng: np.random.Generator) -> list[SampleSource]:
    drawn_groups = draw_shuffled(groups, sample_count, rng)
    return [partial(_load_group, group.directory, rng.permutation(group.sessions).tolist()) for group in drawn_groups]


def _load_pair(pair: AlignedGroup, architecture: Architecture) -> ImageStack:
    """Resample native images as registration does: only the linearly aligned FLAIR is stored in template space."""
    sessions = [SessionFiles(pair.directory, label).load() for label in pair.sessions]
    alignment = load_alignment(pair.directory, pair.sessions)
    alignment = alignment if architecture.affine else align_by_headers(alignment)
    return build_image_stack(sessions, alignment, required=architecture.contrasts)


def _load_group(directory: Path, labels: Sequence[str]) -> Sample:
    images, brains, tumors = zip(*(SessionFiles(directory, label).load_standardized() for label in labels), strict=True)
    box = find_bounding_box(np.any([brain.data for brain in brains], axis=0), MARGIN_MM)
    arrays = [np.stack([volume.data[box] for volume in volumes]) for volumes in (images, brains, tumors)]
    return Sample(ImageStack(images[0].grid.crop(box), arrays[0], arrays[1], arrays[2]))


def _compute_checksum(groups: Sequence[AlignedGroup]) -> str:
    """A checksum of the groups and their files' contents, independent of their paths.

    Compression is not reproducible, so it reads only each gzip trailer: the content's CRC-32 and size.
    """
    digest = sha256(json.dumps([group.sessions for group in groups]).encode())
    for directory in dict.fromkeys(group.directory for group in groups):
        for path in sorted(directory.glob("**/*.nii.gz")):
            with path.open("rb") as file:
                file.seek(-_GZIP_TRAILER_BYTES, os.SEEK_END)
                digest.update(file.read())
    return digest.hexdigest()
