"""The locations and contents of the published weights."""

import shlex
from dataclasses import dataclass
from pathlib import Path

from regpipe.preprocessing.segmentation.models.weights import check_files


@dataclass(frozen=True)
class PublishedModel:
    """`name` is also the directory's. `md5` is the archive's. `files` are the required ones, the checkpoint first."""

    name: str
    title: str
    record_url: str
    archive: str
    md5: str
    license: str
    files: tuple[str, ...]

    def check_directory(self, directory: Path) -> None:
        check_files(directory, self.files, self.describe_fix(directory))

    def describe_fix(self, directory: Path) -> str:
        command = shlex.join(["regpipe", "fetch-models", str(directory.parent), "--only", self.name])
        return f"on a machine with internet, run: {command}"


HD_BET = PublishedModel(
    "hd-bet",
    "HD-BET",
    "https://zenodo.org/records/14445620",
    "release_v1.5.0.zip",
    "f97a36f89f8eb3071ff05c6f9ac66b56",
    "CC BY-NC 4.0, which forbids commercial use",
    ("fold_all/checkpoint_final.pth", "dataset.json", "plans.json"),
)
HD_GLIO = PublishedModel(
    "hd-glio",
    "HD-GLIO",
    "https://zenodo.org/records/4014850",
    "hd_glio_v2_params.zip",
    "65704898365b11630887389a90c10122",
    "CC BY 4.0",
    ("fold_0/model_final_checkpoint.model", "fold_0/model_final_checkpoint.model.pkl", "version"),
)
PUBLISHED_MODELS = {model.name: model for model in (HD_BET, HD_GLIO)}
