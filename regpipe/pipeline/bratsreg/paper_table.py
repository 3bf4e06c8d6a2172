"""Table 1 of the Inception-TransMorph paper: training its six variants, and scoring them on test cases."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from hashlib import sha256
from pathlib import Path

from regpipe.comparison.metrics.landmarks import LandmarkScore, score_landmarks
from regpipe.core.kernels.backend import select_backend
from regpipe.core.progress import logger, report_progress
from regpipe.data.alignment import LinearAlignment
from regpipe.data.contrasts import CONTRASTS
from regpipe.data.fingerprints import compute_image_fingerprint
from regpipe.data.options import Device, Options
from regpipe.data.stack import ImageStack
from regpipe.errors import InputError
from regpipe.io.bratsreg.layout import Case, get_landmarks_path
from regpipe.io.bratsreg.sessions import read_case
from regpipe.io.outputs import OutputDirectory, write_text
from regpipe.io.tables import write_table
from regpipe.pipeline.bratsreg.paper_comparison import (
    LINEAR,
    SOLVER,
    UNREGISTERED,
    VARIANTS,
    CaseScores,
    format_paper_table,
)
from regpipe.pipeline.bratsreg.run import compute_checksums, map_cases
from regpipe.pipeline.bratsreg.submission import transform_landmarks
from regpipe.pipeline.subject import prepare_series
from regpipe.registration.group import register_group
from regpipe.registration.method import Method, load_method
from regpipe.registration.stack import align_by_headers, build_image_stack
from regpipe.training.config import TrainingConfig
from regpipe.training.datasets.dataset import Dataset
from regpipe.training.datasets.pairs import build_pair_dataset
from regpipe.training.loop import train_network
from regpipe.training.split import split_subjects

_OUTPUT_NAMES = _TABLE_NAME, _SPLIT_NAME, _SCORES_NAME = "table.md", "split.csv", "per_case.csv"

type _Alignments = dict[Case, LinearAlignment]


def split_cases(cases: Sequence[Case], test_cases: Sequence[Case], test_fraction: float, seed: int) -> dict[Case, str]:
    """Each case's split. If there are `test_cases`, `test_fraction` is ignored."""
    splits = split_subjects((case.name for case in cases), 0 if test_cases else test_fraction, seed)
    return {case: splits[case.name] for case in cases} | dict.fromkeys(test_cases, "test")


def write_paper_table(splits: dict[Case, str], config: TrainingConfig, directory: Path, device: Device) -> Path:
    """Train each variant of `config` in its own subdirectory, where it can resume, and score the test cases."""
    has_earlier_run = any((directory / variant.directory_name).is_dir() for variant in VARIANTS)
    output = OutputDirectory(directory, owned_names=_OUTPUT_NAMES if has_earlier_run else ())
    output.check(_OUTPUT_NAMES)
    backend = select_backend(device)
    alignments, checksum, fingerprints, excluded = _align_cases(splits)

    @cache
    def build_dataset(affine: bool) -> Dataset:
        training, validation = (
            [partial(_load_stack, case, alignment, affine) for case, alignment in alignments[split].items()]
            for split in ("training", "validation")
        )
        description = f"{len(training)} pairs across a surgery"
        dataset = build_pair_dataset(training, validation, config, description, checksum, mirror=True)
        return replace(dataset, fingerprints=fingerprints)

    options = Options(device=device)
    methods = {LINEAR: load_method(replace(options, methods=("affine",))), SOLVER: load_method(options)}
    for variant in sorted(VARIANTS, key=lambda variant: not variant.affine):
        logger.info("Training %s", variant.title)
        settings = replace(config, affine=variant.affine, inception=variant.inception, edge_weight=float(variant.edges))
        path = train_network(build_dataset(variant.affine), settings, directory / variant.directory_name, backend)
        methods[variant.title] = load_method(replace(options, methods=(config.method,), weights=(path,), refine=False))

    scores, failures = map_cases(alignments["test"], lambda case: _score_case(case, alignments["test"][case], methods))
    if not scores:
        raise InputError("\n".join(["no test case could be scored", *failures.values()]))
    case_counts = {split: len(cases) for split, cases in alignments.items()} | {"test": len(scores)}
    split_rows = ((case.directory.name, split) for split, cases in alignments.items() for case in cases)
    score_rows = (
        [name, title, *(f"{value:.4f}" for value in score)] for name in scores for title, score in scores[name].items()
    )
    markdown = format_paper_table(scores, config, case_counts, [*excluded, *failures])
    with output.write(_TABLE_NAME) as temporary_directory:
        write_table(temporary_directory / _SPLIT_NAME, ("folder", "side"), split_rows)
        write_table(temporary_directory / _SCORES_NAME, ("case", "row", *LandmarkScore._fields), score_rows)
        write_text(temporary_directory / _TABLE_NAME, markdown)
    return directory / _TABLE_NAME


def _align_cases(splits: dict[Case, str]) -> tuple[dict[str, _Alignments], str, frozenset[str], list[str]]:
    """The usable cases' alignments by split, the checksum and fingerprints of non-test cases, and the excluded names.

    Every case is read before training starts, which an invalid one would otherwise abort hours later.
    """
    digest, fingerprints, cases_by_checksum = sha256(), set[str](), dict[bytes, Case]()

    def align_case(case: Case) -> tuple[Case, LinearAlignment]:
        report_progress(f"Checking {case.name}")
        sessions, checksum = read_case(case), "".join(compute_checksums(case).values()).encode()
        if splits[case] == "test" and not sessions[0].landmarks:
            raise InputError(f"{get_landmarks_path(case.find_stems()[0])}: no such file, and a test case needs it")
        if (original := cases_by_checksum.setdefault(checksum, case)) is not case:
            raise InputError(f"{case.directory}: is a copy of {original.directory}")
        _, alignment = prepare_series(sessions, Options(screening=False))
        if splits[case] != "test":
            digest.update(checksum)
            fingerprints.update(compute_image_fingerprint(session.image) for session in sessions)
        return case, alignment

    alignments, excluded = {}, list[str]()
    for split in ("training", "validation", "test"):
        aligned, failures = map_cases((case for case in splits if splits[case] == split), align_case)
        if not aligned:
            raise InputError("\n".join([f"no {split} case can be used", *failures.values()]))
        alignments[split] = dict(aligned.values())
        excluded += failures
    return alignments, digest.hexdigest(), frozenset(fingerprints), excluded


def _load_stack(case: Case, alignment: LinearAlignment, affine: bool) -> ImageStack:
    return build_image_stack(read_case(case), alignment if affine else align_by_headers(alignment), required=CONTRASTS)


def _score_case(case: Case, alignment: LinearAlignment, methods: dict[str, Method]) -> CaseScores:
    logger.info("Scoring %s", case.name)
    sessions = read_case(case)
    baseline, follow_up = (session.landmarks or {} for session in sessions)
    landmarks = {UNREGISTERED: follow_up}
    for title, method in methods.items():
        landmarks[title] = transform_landmarks(register_group(sessions, alignment, method))
    return {title: score_landmarks(baseline, follow_up, points) for title, points in landmarks.items()}
