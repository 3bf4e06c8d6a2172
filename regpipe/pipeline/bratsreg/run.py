"""Registering BraTS-Reg cases into a submission, and scoring them."""

import json
from collections.abc import Callable, Iterable, Sequence
from hashlib import file_digest
from pathlib import Path

from regpipe.comparison.metrics.landmarks import LandmarkScore, average_scores, score_landmarks
from regpipe.core.progress import logger
from regpipe.core.version import __version__, compute_source_digest
from regpipe.data.contrasts import CONTRASTS
from regpipe.data.fingerprints import check_training_overlap, compute_image_fingerprint
from regpipe.data.options import Options
from regpipe.data.quality import log_issues
from regpipe.data.registration import Registration
from regpipe.errors import InputError, ToolError
from regpipe.io.bratsreg.layout import Case
from regpipe.io.bratsreg.sessions import read_case, read_case_landmarks
from regpipe.io.landmarks import read_landmarks
from regpipe.io.outputs import OutputDirectory, read_metadata, write_metadata
from regpipe.io.tables import write_table
from regpipe.pipeline.bratsreg.submission import get_submission_names, write_submission
from regpipe.pipeline.subject import prepare_series
from regpipe.registration.group import register_group
from regpipe.registration.method import Method, load_method

SCORES_NAME = "scores.csv"
_MANIFEST_DIRECTORY = "records"
_FORMAT = 1

type _ScorePair = tuple[LandmarkScore, LandmarkScore]  # after and before registration


def register_case(case: Case, method: Method, options: Options) -> Registration:
    return register_group(*prepare_series(read_case(case), options), method)


def map_cases[Output](
    cases: Iterable[Case], function: Callable[[Case], Output]
) -> tuple[dict[str, Output], dict[str, str]]:
    """By case name: the outputs of `function`, and the error message of each case on which it fails."""
    outputs, failures = {}, {}
    for case in cases:
        try:
            outputs[case.name] = function(case)
        except (InputError, ToolError, PermissionError) as error:
            logger.warning("Excluded %s: %s", case.name, error)
            failures[case.name] = str(error)
    return outputs, failures


def register_cases(cases: Sequence[Case], options: Options, directory: Path, optional_files: bool) -> dict[str, str]:
    """Write each case's submission and the scores. Returns the error message of each case that failed."""
    method, manifests = load_method(options), directory / _MANIFEST_DIRECTORY
    OutputDirectory(directory, owned_names=[SCORES_NAME] if manifests.is_dir() else []).check([SCORES_NAME])
    OutputDirectory(manifests).create()
    if names := sorted({path.stem for path in manifests.glob("*.json")} - {case.name for case in cases}):
        logger.warning("%s also has an earlier run's cases, which are not scored now: %s", directory, ", ".join(names))

    def register_and_score(case: Case) -> _ScorePair | str:
        """The scores, or the status that says why there are none."""
        landmarks_path = _update_submission(case, method, options, directory, optional_files)
        baseline, follow_up = read_case_landmarks(case)
        if not baseline:
            logger.info("%s: registered, but not scored, as it has no baseline landmarks", case.name)
            return "no baseline landmarks"
        if (trained := method.training_fingerprints) and check_training_overlap(trained, _compute_fingerprints(case)):
            logger.warning("%s: registered, but not scored, as the weights were trained or validated on it", case.name)
            return "training case"
        score = score_landmarks(baseline, follow_up, read_landmarks(landmarks_path))
        logger.info("%s: %s", case.name, score)
        return score, score_landmarks(baseline, follow_up, follow_up)

    (directory / SCORES_NAME).unlink(missing_ok=True)
    scores, failures = map_cases(cases, register_and_score)
    _write_scores(directory / SCORES_NAME, scores, failures)
    return failures


def _update_submission(case: Case, method: Method, options: Options, directory: Path, optional_files: bool) -> Path:
    """Register `case` unless its manifest has the same inputs and settings. Returns the path of its landmarks."""
    settings = {"version": __version__, "source": compute_source_digest(), "method": method.name, **method.provenance}
    settings |= {"contrasts": options.contrasts or CONTRASTS, "optional_files": optional_files}
    expected = json.loads(json.dumps({"format": _FORMAT, "settings": settings, "inputs": compute_checksums(case)}))
    manifest_path = directory / _MANIFEST_DIRECTORY / f"{case.name}.json"
    manifest = read_metadata(manifest_path, _FORMAT) if manifest_path.exists() else {}
    names = get_submission_names(case.name, optional_files)
    if manifest != expected or not all((directory / name).exists() for name in names.values()):
        owns_optional = manifest.get("settings", {}).get("optional_files", False)
        owned_names = get_submission_names(case.name, owns_optional).values() if manifest else ()
        output = OutputDirectory(directory, owned_names=owned_names)
        output.check(names.values())
        registration = register_case(case, method, options)
        log_issues(registration.issues, case.name)
        # If the write is interrupted, this manifest owns the old and the new files, but matches no inputs.
        write_metadata(manifest_path, _FORMAT, {"settings": {"optional_files": owns_optional or optional_files}})
        write_submission(registration, output, case.name, optional_files)
        write_metadata(manifest_path, _FORMAT, expected)
    return directory / names["landmarks"]


def _compute_fingerprints(case: Case) -> list[str]:
    return [compute_image_fingerprint(session.image) for session in read_case(case)]


def compute_checksums(case: Case) -> dict[str, str]:
    """The SHA-256 of each of the case's files and masks, by file name."""
    paths = sorted(filter(Path.is_file, case.directory.glob(f"{case.name}_0[01]_*")))
    checksums = {}
    for path in filter(None, (*paths, *map(case.get_mask_path, case.find_stems()))):
        if not path.is_file():
            raise InputError(f"{path}: no such file")
        with path.open("rb") as file:
            checksums[path.name] = file_digest(file, "sha256").hexdigest()
    return checksums


def _write_scores(path: Path, scores: dict[str, _ScorePair | str], failures: dict[str, str]) -> None:
    def format_cells(after: LandmarkScore, before: LandmarkScore) -> list[object]:
        return ["scored", *(f"{value:.4f}" for value in (*after, *before[:2]))]

    columns = ("case", "status", *LandmarkScore._fields, "median_before_mm", "mean_before_mm")
    cells = {name: [pair] if isinstance(pair, str) else format_cells(*pair) for name, pair in scores.items()}
    rows = [[name, *row] for name, row in sorted((cells | {name: ["failed"] for name in failures}).items())]
    if pairs := [pair for pair in scores.values() if not isinstance(pair, str)]:
        after, before = map(average_scores, zip(*pairs, strict=True))
        logger.info("Mean over %d scored cases: %s; median before %.2f mm", len(pairs), after, before.median_mm)
        rows.append(["overall", *format_cells(after, before)])
    write_table(path, columns, (row + [""] * (len(columns) - len(row)) for row in rows))
