"""Restrict `torch.load` to tensors and plain data. Drivers run this file by its path, before loading a model.

nnU-Net passes weights_only=False, because its checkpoints hold a training log of numpy values. Inference does not read
that log, so those values are replaced with placeholders.
"""

import pickle
from typing import Any

import torch

_NUMPY_NAMES = [
    "numpy.dtype",
    "numpy.ndarray",
    *(f"numpy.{core}.multiarray.{name}" for core in ("core", "_core") for name in ("scalar", "_reconstruct")),
]


class Placeholder:
    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


def restrict_torch_load() -> None:
    load = torch.load

    def load_weights(path: Any, *arguments: Any, **options: Any) -> Any:
        try:
            return load(path, *arguments, **options | {"weights_only": True})
        except pickle.UnpicklingError:  # torch's message advises weights_only=False
            raise SystemExit(f"{path}: is damaged, or holds Python objects that could run code when loaded") from None

    torch.load = load_weights  # first, since Python continues if a sitecustomize.py fails on an older torch
    torch.serialization.add_safe_globals([(Placeholder, name) for name in _NUMPY_NAMES])


if __name__ == "<run_path>":
    restrict_torch_load()
