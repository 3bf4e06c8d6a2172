"""HD-BET, HD-GLIO and any nnU-Net v2 model, behind one interface. Nothing here downloads, or imports torch."""

import re
from abc import ABC, abstractmethod
from collections.abc import Container, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, Literal

from regpipe.core.tools import Tool, define_isolated_tool, require_tools
from regpipe.data.label_schemes import LABEL_SCHEMES
from regpipe.errors import InputError
from regpipe.preprocessing.segmentation.models import nnunet
from regpipe.preprocessing.segmentation.models.published import HD_BET, HD_GLIO
from regpipe.preprocessing.segmentation.models.weights import check_files, compute_checksum
from regpipe.preprocessing.segmentation.work_directory import DRIVER_DIRECTORY, WorkDirectory, open_work_directory

if TYPE_CHECKING:
    from regpipe.core.volume import Volume
    from regpipe.data.session import Session


@dataclass(frozen=True)
class Segmenter(ABC):
    """An external tool with its model `directory`, which is only read."""

    directory: Path
    name: ClassVar[str]
    tool: ClassVar[Tool]
    mask: ClassVar[Literal["brain", "tumor"]] = "tumor"
    """The key of `Session.masks` that it fills in."""
    _orientation: ClassVar[str] = "LAS"  # as FSL's MNI152

    @property
    @abstractmethod
    def contrasts(self) -> tuple[str, ...]:
        """The samplesheet columns that it needs, in channel order. Empty stands for any primary contrast."""

    @abstractmethod
    def check_model(self) -> None:
        """Raise an InputError unless `directory` holds a complete model. Large files are not read in full."""

    def explain_missing_contrasts(self, contrasts: Container[str]) -> str | None:
        """The issue's message if a session with these `contrasts` lacks an input, and otherwise None."""
        missing = [name for name in self.contrasts if name not in contrasts]
        return f"has no {self.mask} mask, as {self.tool.name} needs {', '.join(missing)} too" if missing else None

    def can_supply_mask(self, masks: Container[str], contrasts: Container[str]) -> bool:
        """Whether a session with these `masks` and `contrasts` lacks this mask, and has the inputs for it."""
        return self.mask not in masks and not self.explain_missing_contrasts(contrasts)

    def segment(self, session: "Session", device: str = "auto") -> "Session":
        """Fill in the brain or tumor mask, unless the session has it. Secondary images must be coregistered.

        Raises:
            InputError: If the tool, its weights, a contrast or the device is missing.
            ImplausibleError: If the mask fails a plausibility check.
        """
        from regpipe.core.kernels.backend import check_device
        from regpipe.preprocessing.segmentation import masks

        if self.mask in session.masks:
            return session
        self.check_model()
        require_tools([self.tool])
        check_device(device)  # HD-GLIO would silently fall back to the CPU
        if cause := self.explain_missing_contrasts(session.images):
            raise InputError(f"{session.name}: {cause}")
        checksum = compute_checksum(self.directory, self._list_checkpoints())
        grid = masks.reorient_grid(session.image.grid, self._orientation)
        brain_mask = masks.get_or_extract_brain(session) if self.mask == "tumor" else None
        contrasts = self.contrasts or (session.primary_column,)
        channels = masks.build_channels(session, contrasts, grid, brain_mask)
        with open_work_directory(self.tool.name) as work_directory:
            inputs = list(map(work_directory.write_input, contrasts, channels))
            tool_version = self._predict_labels(work_directory, inputs, device)
            labels = work_directory.read_labels("labels", grid)
        sources = session.sources | {self.mask: f"{self.tool.name} {tool_version}, weights {checksum}"}
        if not brain_mask:
            return replace(session, brain_mask=masks.build_brain_mask(session, labels, self.tool.name), sources=sources)
        mask = masks.build_tumor_mask(labels, brain_mask, self._list_non_tumor_labels(), session.name, self.tool.name)
        return self._add_compartments(replace(session, tumor_mask=mask, sources=sources), labels)

    @abstractmethod
    def _list_checkpoints(self) -> Sequence[str]:
        """Paths relative to `directory`."""

    @abstractmethod
    def _predict_labels(self, work_directory: WorkDirectory, inputs: Sequence[Path], device: str) -> str:
        """Write labels.nii.gz, and return the tool's version."""

    def _list_non_tumor_labels(self) -> Sequence[int]:
        return ()

    def _add_compartments(self, session: "Session", labels: "Volume") -> "Session":
        """Keep the tool's `labels` within the session's tumor mask, if their scheme is known."""
        return session


class HdBet(Segmenter):
    name = HD_BET.name
    tool = define_isolated_tool(HD_BET.title, "segmenters", modules=["HD_BET", "nnunetv2"])
    mask = "brain"
    contrasts = ()

    def check_model(self) -> None:
        HD_BET.check_directory(self.directory)
        nnunet.check_plans(self.directory)

    def _list_checkpoints(self) -> Sequence[str]:
        return HD_BET.files[:1]

    def _predict_labels(self, work_directory: WorkDirectory, inputs: Sequence[Path], device: str) -> str:
        work_directory.run_driver(self.tool, "nnunet_v2.py", self.directory, *inputs, "--device", device, "--hd-bet")
        return self.tool.get_version("HD-BET")


class HdGlio(Segmenter):
    name = HD_GLIO.name
    tool = define_isolated_tool(HD_GLIO.title, "hd-glio", programs=["hd_glio_predict"])
    contrasts = ("t1", "t1ce", "t2", "flair")

    def check_model(self) -> None:
        HD_GLIO.check_directory(self.directory)
        if (self.directory / "version").read_bytes().strip() != b"2":
            hint = HD_GLIO.describe_fix(self.directory)
            raise InputError(f"{self.directory}: is not version 2 of HD-GLIO's weights; {hint}")

    def _list_checkpoints(self) -> Sequence[str]:
        return HD_GLIO.files[:1]

    def _predict_labels(self, work_directory: WorkDirectory, inputs: Sequence[Path], device: str) -> str:
        from regpipe.preprocessing.segmentation.models.nnunet_v1 import sanitize_model_info

        # HD-GLIO writes logs to its model directory and deletes one of another version, so it gets a separate one.
        link_directory = work_directory.path / "hd_glio_params"
        (link_directory / "fold_0").mkdir(parents=True)
        checkpoint, info, version = HD_GLIO.files
        (link_directory / info).write_bytes(sanitize_model_info(self.directory / info))
        for file in (checkpoint, version, "postprocessing.json"):  # a dangling link means no postprocessing
            (link_directory / file).symlink_to(self.directory / file)
        options = chain(*zip(("-t1", "-t1c", "-t2", "-flair"), inputs, strict=True))
        environment = {"PYTHONPATH": str(DRIVER_DIRECTORY / "hd_glio_site")}
        if device == "cpu":
            environment["CUDA_VISIBLE_DEVICES"] = ""
        program = self.tool.get_program_path("hd_glio_predict")
        output = work_directory.run_command([program, *options, "-o", "labels.nii.gz"], environment)
        return match[1] if (match := re.search(r"^hd-glio (\S+)$", output, re.MULTILINE)) else "of unknown version"

    def _add_compartments(self, session: "Session", labels: "Volume") -> "Session":
        from regpipe.preprocessing.segmentation.masks import add_compartments

        return add_compartments(session, labels, LABEL_SCHEMES["hd-glio"])


class NnUNet(Segmenter):
    name = "nnunet"
    tool = define_isolated_tool("nnU-Net", "segmenters", modules=["nnunetv2"])
    _orientation = "LPS"  # as BraTS, on which most glioma models are trained

    @property
    def contrasts(self) -> tuple[str, ...]:
        return nnunet.read_contrasts(self.directory)

    def check_model(self) -> None:
        check_files(self.directory, ["dataset.json", "plans.json"], nnunet.LAYOUT_HINT)
        check_files(self.directory, self._list_checkpoints(), "copy the model again, or finish its training")
        nnunet.check_plans(self.directory)
        nnunet.read_contrasts(self.directory)
        nnunet.read_non_tumor_labels(self.directory)

    def _list_checkpoints(self) -> Sequence[str]:
        return [f"fold_{fold}/checkpoint_final.pth" for fold in nnunet.list_folds(self.directory)]

    def _predict_labels(self, work_directory: WorkDirectory, inputs: Sequence[Path], device: str) -> str:
        options = ["--device", device, "--folds", *nnunet.list_folds(self.directory)]
        work_directory.run_driver(self.tool, "nnunet_v2.py", self.directory, *inputs, *options)
        return self.tool.get_version("nnunetv2")

    def _list_non_tumor_labels(self) -> Sequence[int]:
        return nnunet.read_non_tumor_labels(self.directory)


_SEGMENTER_TYPES: dict[str, type[HdBet | HdGlio | NnUNet]] = {cls.name: cls for cls in (HdBet, HdGlio, NnUNet)}


def load_segmenter(name: str, directory: Path) -> Segmenter:
    if name not in _SEGMENTER_TYPES:
        raise InputError(f"segmenter {name!r} is unknown: choose {', '.join(_SEGMENTER_TYPES)}")
    segmenter = _SEGMENTER_TYPES[name](directory.absolute())
    segmenter.check_model()
    return segmenter


def select_segmenters(models: Path | None, tumor_model: Path | None) -> list[Segmenter]:
    """Return the brain segmenter, if any, and then the tumor segmenter. An nnU-Net `tumor_model` replaces HD-GLIO.

    `models` may hold only one of the published models. HD-GLIO is therefore not validated here, nor HD-BET if only
    HD-GLIO is present: call `check` once a session needs the segmenter.
    """
    segmenters: list[Segmenter] = []
    if models:
        segmenters = [HdBet(models.absolute() / HdBet.name), HdGlio(models.absolute() / HdGlio.name)]
        if segmenters[0].directory.exists() or not segmenters[1].directory.exists():
            segmenters[0].check_model()
    return [*segmenters[:1], load_segmenter(NnUNet.name, tumor_model)] if tumor_model else segmenters
