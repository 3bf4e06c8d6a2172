"""The layout of a result directory, and reading its manifest."""

import os
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from regpipe.core.displacement import DisplacementField
from regpipe.core.grid import REVERSED_AXES, Grid, build_header_grid
from regpipe.errors import InputError
from regpipe.io.images.itk import read_field
from regpipe.io.images.reader import READ_ERRORS, read_volume
from regpipe.io.outputs import OutputDirectory, read_metadata

FORMAT = 1
RESULT_MANIFEST = "result.json"
INTERVAL_MANIFEST = "interval.json"  # so that a search for result.json finds a cohort's groups and nothing else
REPORT_NAME = "report.html"

TABLE_NAMES = ("metrics", "growth", "growth_consecutive", "volumes", "response", "lesions", "regions", "recurrence")
GROUP_FILE_NAMES = {"mean": "mean.nii.gz", "report": REPORT_NAME, **{name: f"{name}.csv" for name in TABLE_NAMES}}
"""The files that a result has once, by their keys in its manifest."""


@dataclass(frozen=True)
class SavedScan:
    """One scan's files, all of which are in `paths`, and its entry in the manifest's `visits`. `number` is from 1."""

    number: int
    session: str | None
    image: Path
    to_mean: Path
    from_mean: Path
    warped_brain: Path | None
    warped_tumor: Path | None
    paths: dict[str, Path]
    visit: dict[str, Any]
    has_image_copy: bool


@dataclass(frozen=True)
class SavedResult:
    """`in_icbm` is whether the mean space is ICBM's. `files` are the manifest and every path that it lists.

    A compact result has no `mean` and no warped volumes.
    """

    mean: Path | None
    in_icbm: bool
    scans: list[SavedScan]
    files: list[Path]
    manifest: dict[str, Any]
    manifest_path: Path

    def read_mean_grid(self) -> Grid:
        if self.mean:
            return read_volume(self.mean).grid
        grid = self.manifest["mean_grid"]
        return build_header_grid(grid["shape"], grid["affine"])


def describe_mean_grid(grid: Grid) -> dict[str, Any]:
    """What a compact result's manifest has in place of the mean: the shape and affine of that file's header."""
    return {"mean_grid": {"shape": grid.shape[::-1], "affine": grid.affine[:, REVERSED_AXES]}}


def get_scan_file_name(number: int, key: str) -> str:
    return f"scan{number}_{key}.nii.gz"


class _ResultDirectory(OutputDirectory):
    def read_owned_names(self) -> list[str]:
        """The files that its manifests list. If 0.1.0 was killed, the manifest is still in its temporary directory."""
        paths = [self.path / RESULT_MANIFEST, self.path / INTERVAL_MANIFEST]
        owned_names = []
        for manifest_path in list(filter(Path.exists, paths)) or self.path.glob(f".draft-*/{RESULT_MANIFEST}"):
            manifest = read_metadata(manifest_path, FORMAT)
            if "regpipe" not in manifest:
                raise InputError(f"{manifest_path}: was not written by regpipe; choose another output directory")
            owned_names += [manifest_path.name, *(name for key, name in GROUP_FILE_NAMES.items() if key in manifest)]
            for number, entry in enumerate(manifest.get("scans", ()), 1):
                owned_names += [name for key, name in entry.items() if name == get_scan_file_name(number, key)]
        return owned_names


def open_result_directory(path: Path, protected_inputs: Collection[Path] = ()) -> OutputDirectory:
    """An output directory that owns the files of any result in it."""
    output = _ResultDirectory(path, protected_inputs)
    output.check()
    output.read_owned_names()  # rejects another program's manifest before any work
    return output


def read_result(source: str | os.PathLike[str]) -> SavedResult:
    """Read a result's directory or its manifest. No image or field is opened."""
    path = Path(source)
    if path.is_dir():
        # If both exist, 0.1.0 wrote a result over an interval's files.
        path = next(filter(Path.exists, (path / RESULT_MANIFEST, path / INTERVAL_MANIFEST)), path / RESULT_MANIFEST)
    hint = f"give the directory of one registration, or its {RESULT_MANIFEST}"
    if not path.is_file():
        raise InputError(f"{path}: no such file; {hint}")
    if path.suffix != ".json":
        raise InputError(f"{path}: is not a result; as the first argument, {hint}")
    manifest, directory = read_metadata(path, FORMAT), path.parent.resolve()
    is_compact = "mean_grid" in manifest

    def read_scan(number: int, entry: dict[str, str]) -> SavedScan:
        paths = {key: Path(os.path.normpath(directory / name)) for key, name in entry.items()}
        image, to_mean, from_mean = (paths[key] for key in ("image", "to_mean", "from_mean"))
        brain = None if is_compact else paths["warped_brain"]
        visit = manifest["visits"][number - 1] if "visits" in manifest else {"session": None}
        tumor, has_copy = paths.get("warped_tumor"), entry["image"] == get_scan_file_name(number, "image")
        return SavedScan(number, visit["session"], image, to_mean, from_mean, brain, tumor, paths, visit, has_copy)

    try:
        scans = [read_scan(number, entry) for number, entry in enumerate(manifest["scans"], 1)]
        files = [path, *(directory / name for name in _iterate_strings(manifest | {"issues": None, "visits": None}))]
        mean = None if is_compact else directory / manifest["mean"]
        return SavedResult(mean, manifest.get("space") == "icbm", scans, files, manifest, path)
    except (AttributeError, LookupError, TypeError):
        raise InputError(f"{path}: is not the manifest of a registration") from None


def read_saved_field(path: Path) -> DisplacementField:
    """Read a scan's `to_mean` or `from_mean`, which include the affine."""
    try:
        vectors, grid = read_field(path)
    except READ_ERRORS as error:
        raise InputError(f"{path}: this field of the result is missing or damaged") from error
    return DisplacementField(np.ascontiguousarray(vectors), grid, "affine")


def _iterate_strings(value: object) -> Iterator[str]:
    """Every string in a JSON value."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _iterate_strings(item)
