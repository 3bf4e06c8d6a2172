"""Checkpoints: safetensors files with the network's architecture, a format version and a checksum."""

import json
import os
from dataclasses import asdict, dataclass, replace
from hashlib import sha256
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from regpipe.data.architecture import Architecture
from regpipe.data.methods import METHODS, PAIRWISE
from regpipe.errors import InputError
from regpipe.io.outputs import write_atomically

FORMAT = 1
_HEADER_KEY = "regpipe"


@dataclass(frozen=True, eq=False)
class Checkpoint:
    """`metadata` describes the training, and must be JSON-serializable."""

    architecture: Architecture
    arrays: dict[str, np.ndarray]
    metadata: dict[str, Any]

    @property
    def checksum(self) -> str:
        digest = sha256(json.dumps([self.architecture.to_metadata(), self.metadata], sort_keys=True).encode())
        for name, array in sorted(self.arrays.items()):
            digest.update(f"{name}{array.shape}".encode() + array.tobytes())
        return digest.hexdigest()

    @property
    def training_fingerprints(self) -> frozenset[str] | None:
        """Those of the real scans that trained or validated the weights. None if 0.1.0 trained them on a cohort."""
        if "fingerprints" not in self.metadata and self.metadata.get("data", "simulated") != "simulated":
            return None
        return frozenset(self.metadata.get("fingerprints", ()))

    def write(self, path: Path) -> None:
        header = {
            "format": FORMAT,
            "design": self.architecture.to_metadata(),
            "notes": self.metadata,
            "checksum": self.checksum,
        }
        with write_atomically(path) as temporary_path:
            temporary_path.write_bytes(save(self.arrays, {_HEADER_KEY: json.dumps(header)}))


def read_checkpoint(path: Path, method: str | None = None) -> Checkpoint:
    """Read a checkpoint and verify its checksum, and its method if `method` is given."""
    if not path.is_file():
        raise InputError(f"{path}: no such weights file")
    try:
        with safe_open(path, "numpy") as file:
            header = json.loads((file.metadata() or {})[_HEADER_KEY])
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118  (not a dict)
        version = header["format"]
        if version == FORMAT:
            checkpoint = Checkpoint(Architecture.from_metadata(header["design"]), arrays, header["notes"])
    except (SafetensorError, KeyError, TypeError, ValueError):
        raise InputError(f"{path}: is truncated, damaged or not a regpipe checkpoint") from None
    if version != FORMAT:
        raise InputError(f"{path}: has format {version}, but this regpipe reads format {FORMAT}")
    if checkpoint.checksum != header.get("checksum"):
        raise InputError(f"{path}: is damaged (its checksum does not match)")
    if method and checkpoint.architecture.method != method:
        raise InputError(f"{path}: holds weights for {checkpoint.architecture.method}, not {method}")
    return checkpoint


def find_weights(method: str, given: str | os.PathLike[str] | None) -> Path:
    """`given`, or else the path of the shipped weights."""
    if path := given or METHODS[method].shipped_weights_path:
        return Path(path)
    raise InputError(f"--weights: {method} has to be trained on your cohort first; see `regpipe train --help`")


def read_initial_weights(method: str, given: Path | None) -> Checkpoint | None:
    """The checkpoint that training on a cohort starts from: `given`, the shipped one, or None."""
    path = given or METHODS[method].shipped_weights_path
    return read_checkpoint(path, method) if path else None


def check_initial_weights(given: Architecture, expected: Architecture) -> None:
    """Initial weights must have the `expected` architecture, or that of its first stage."""
    if given not in (expected, replace(expected, soft_mask=None)):
        name = next(name for name, value in asdict(expected).items() if getattr(given, name) != value)
        raise InputError(
            f"--weights: they were trained with {name.replace('_', ' ')} {getattr(given, name)}, "
            f"but this training has {getattr(expected, name)}"
        )


def check_group_size(path: Path, architecture: Architecture, scan_count: int) -> None:
    if architecture.method in PAIRWISE and scan_count != 2:
        raise InputError(
            f"{architecture.method} registers two scans, not {scan_count}; the solver and groupnet take any number"
        )
    if architecture.scans not in (None, scan_count):
        raise InputError(f"{path}: was trained on groups of {architecture.scans} scans, and cannot take {scan_count}")


def check_preservation(path: Path, architecture: Architecture, preserve_tumor_volume: bool) -> None:
    if architecture.preserves_tumor_volume and not preserve_tumor_volume:
        raise InputError(f"{path}: was trained to preserve the tumor's volume; add --preserve-tumor-volume")
    if preserve_tumor_volume and not architecture.preserves_tumor_volume:
        raise InputError(f"{path}: was trained without --preserve-tumor-volume, and cannot be used with it")
