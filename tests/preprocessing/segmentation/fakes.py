"""Fake programs and model directories, for behavior that cannot be provoked in the real ones."""

import json
import os
import pickle
import sys
import zipfile
from pathlib import Path

from regpipe.preprocessing.segmentation.models.published import HD_BET, HD_GLIO


class FileCreator:
    """Creates the file at `path` if it is unpickled without restriction."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def write_program(path, code, monkeypatch):
    """Write an executable Python script, and prepend its directory to PATH."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!{sys.executable}\n{code}")
    path.chmod(0o755)
    monkeypatch.setenv("PATH", str(path.parent), prepend=os.pathsep)


def write_checkpoint(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr(zipfile.ZipInfo("data.pkl"), bytes(range(256)) * 1000)


def write_nnunet_model(directory, channels=("FLAIR",), labels=None, folds=(0,), **dataset):
    for fold in folds:
        write_checkpoint(directory / f"fold_{fold}" / "checkpoint_final.pth")
    dataset |= {"channel_names": dict(enumerate(channels)), "labels": {"background": 0, **(labels or {"tumor": 1})}}
    directory.mkdir(exist_ok=True)
    (directory / "dataset.json").write_text(json.dumps(dataset))
    (directory / "plans.json").write_text("{}")
    return directory


def write_published_models(models):
    write_nnunet_model(models / HD_BET.name, ["MRI"], {"brain": 1}, ["all"])
    weights, plans, version = (models / HD_GLIO.name / name for name in HD_GLIO.files)
    weights.parent.mkdir(parents=True)
    weights.write_bytes(pickle.dumps(bytes(range(256)) * 1000, protocol=2))
    plans.write_bytes(pickle.dumps({"name": "nnUNetTrainerV2", "init": ("plans.pkl", 0), "plans": {}}))
    version.write_text("2\n")
    return models


def read_tree(directory):
    """The bytes of each file by relative path; False for a directory."""
    return {path.relative_to(directory): path.is_file() and path.read_bytes() for path in directory.rglob("*")}
