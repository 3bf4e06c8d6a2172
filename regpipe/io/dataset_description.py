"""The files that make the results a BIDS derivative dataset, and record their provenance."""

import json
from collections.abc import Iterable, Mapping
from importlib import metadata
from pathlib import Path
from platform import python_version

from regpipe.core.version import __version__
from regpipe.data.identifiers import to_bids_label
from regpipe.io.outputs import write_text
from regpipe.io.tables import write_table

_NAME = "regpipe results"
_LIBRARIES = ("nibabel", "nilearn", "numba", "numpy", "scipy", "SimpleITK")
_BIDSIGNORE_PATTERNS = (
    *("*.csv", "*.html", "alignment.json", "*_visit.json", "*_dose.*"),
    # bids-validator matches no directory against a pattern with a trailing slash.
    *("/comparison", "/corrections", "/pipeline_info", "/study", "/superseded", "/training", "groups", "intervals"),
)


def write_dataset_description(directory: Path, subjects: Iterable[str], options: Mapping[str, object]) -> None:
    """`options` are all options of the run, including defaults and seeds. Paths are reduced to their file names."""
    options = {name: _remove_directories(value) for name, value in options.items()}
    description = {
        "Name": _NAME,
        "BIDSVersion": "1.10.0",
        "DatasetType": "derivative",
        "GeneratedBy": [{"Name": "regpipe", "Version": __version__, "Options": options}],
    }
    write_text(directory / "dataset_description.json", json.dumps(description, indent=2, default=str) + "\n")
    write_text(directory / ".bidsignore", "".join(f"{pattern}\n" for pattern in _BIDSIGNORE_PATTERNS))
    rows = ((f"sub-{to_bids_label(subject)}", subject) for subject in subjects)
    write_table(directory / "participants.tsv", ("participant_id", "subject"), rows)


def is_own_output(directory: Path) -> bool:
    path = directory / "dataset_description.json"
    return path.is_file() and json.dumps(_NAME).encode() in path.read_bytes()


def _remove_directories(value: object) -> object:
    if isinstance(value, tuple):
        return list(map(_remove_directories, value))
    is_path = isinstance(value, Path) or (isinstance(value, str) and Path(value).is_absolute())
    return Path(str(value)).name if is_path else value


def write_versions(path: Path, others: Mapping[str, object]) -> None:
    """Write the versions of regpipe, its libraries and `others` as YAML, of which JSON values are a subset."""
    libraries = {name: metadata.version(name) for name in _LIBRARIES}
    versions = {"regpipe": __version__, "python": python_version(), **libraries, **others}
    write_text(path, "".join(f"{name}: {json.dumps(version)}\n" for name, version in versions.items()))
