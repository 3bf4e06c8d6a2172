"""Integrity checks of a model's files, and the manifest of a downloaded model."""

import hashlib
import json
import zipfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from regpipe.errors import InputError
from regpipe.io.outputs import read_metadata, write_metadata

MANIFEST_NAME = "manifest.regpipe.json"
_FORMAT = 1
_PICKLE_MAGIC = b"\x80"


def compute_file_digest(path: Path, algorithm: str = "sha256") -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: hashlib.new(algorithm, usedforsecurity=False)).hexdigest()


def write_manifest(directory: Path, origin: dict[str, str]) -> None:
    files = {
        path.relative_to(directory).as_posix(): {"bytes": path.stat().st_size, "sha256": compute_file_digest(path)}
        for path in sorted(filter(Path.is_file, directory.rglob("*")))
    }
    write_metadata(directory / MANIFEST_NAME, _FORMAT, {**origin, "files": files})


def read_manifest(directory: Path) -> dict[str, dict[str, Any]]:
    """Each file's size and checksum at download; empty for a directory that was populated manually."""
    path = directory / MANIFEST_NAME
    return read_metadata(path, _FORMAT).get("files", {}) if path.exists() else {}


def check_files(directory: Path, names: Iterable[str], hint: str) -> None:
    """Raise an InputError that ends in `hint` if one of `names`, or a file in the manifest, is missing or truncated."""
    if not directory.is_dir():
        raise InputError(f"{directory}: {'is not a directory' if directory.exists() else 'no such directory'}; {hint}")
    manifest = read_manifest(directory)
    for name in dict.fromkeys([*names, *manifest]):
        path = directory / name
        if not path.is_file():
            raise InputError(f"{path}: no such file; {hint}")
        if not (path.stat().st_size == manifest[name]["bytes"] if name in manifest else _is_complete(path)):
            raise InputError(f"{path}: is truncated or damaged; {hint}")


def compute_checksum(directory: Path, names: Sequence[str]) -> str:
    """Verify files against the manifest, and return a prefix of the SHA-256 of the file, or of several digests."""
    manifest, digests = read_manifest(directory), [compute_file_digest(directory / name) for name in names]
    for name, digest in zip(names, digests, strict=True):
        if name in manifest and manifest[name]["sha256"] != digest:
            raise InputError(f"{directory / name}: has changed since it was fetched; run regpipe fetch-models again")
    return (digests[0] if len(digests) == 1 else hashlib.sha256("".join(digests).encode()).hexdigest())[:12]


def _is_complete(path: Path) -> bool:
    if path.suffix == ".json":
        try:
            return isinstance(json.loads(path.read_bytes()), dict)
        except ValueError:
            return False
    if path.suffix == ".pkl":
        return path.read_bytes().endswith(b".")  # a pickle's last opcode
    if path.suffix in (".pth", ".model"):
        with path.open("rb") as file:  # torch saves zip files; before version 1.6, pickles with no end marker
            return file.read(1) == _PICKLE_MAGIC or zipfile.is_zipfile(file)
    return True
