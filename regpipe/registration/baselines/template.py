"""Iterative template construction, which turns a pairwise tool into a groupwise method."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal

import numpy as np

from regpipe.core.affine import build_affine
from regpipe.core.displacement import Deformation
from regpipe.core.grid import RAS_AFFINE, Grid
from regpipe.core.progress import report_progress
from regpipe.core.volume import Volume
from regpipe.data.stack import ImageStack
from regpipe.io.images.nifti import write_image
from regpipe.registration.baselines.displacements import build_deformation, center_displacements, warp_channels
from regpipe.registration.baselines.inputs import MaskedImage, average_images, prepare_images

FIXED, FIXED_MASK = "fixed.nii.gz", "fixed_mask.nii.gz"
MOVING, MOVING_MASK = "moving.nii.gz", "moving_mask.nii.gz"


@dataclass(frozen=True, kw_only=True)
class TemplateBuilder(ABC):
    """Each iteration registers every image to the template from the identity, centers the fields, and averages.

    Attributes:
        min_spacing_mm: Finer images are downsampled to this spacing, which the fields keep.
        initial_template: The first or the middle image, which then needs no registration, or the mean.
    """

    min_spacing_mm: float = 1
    iteration_count: int = 1
    initial_template: Literal["first", "middle", "mean"] = "middle"

    @abstractmethod
    def register_pair(self, work_directory: Path, grid: Grid) -> np.ndarray:
        """(3, *grid.shape) displacements in RAS mm, from the `FIXED` file in `work_directory` to the `MOVING` one."""

    def update_template(self, warped_images: list[MaskedImage]) -> MaskedImage:
        return average_images(warped_images)

    def __call__(self, stack: ImageStack) -> list[Deformation]:
        inputs, grid = prepare_images(stack, self.min_spacing_mm)
        initial_index = {"first": 0, "middle": len(inputs) // 2}.get(self.initial_template)
        template = average_images(inputs) if initial_index is None else inputs[initial_index]
        for iteration in range(self.iteration_count):
            fields = []
            for step, moving in enumerate(inputs, iteration * len(inputs)):
                report_progress("Building the template", step, self.iteration_count * len(inputs))
                fields.append(self._estimate_displacements(template, moving, float(grid.spacing[0])))
            fields = center_displacements(fields)
            if iteration + 1 < self.iteration_count:
                template = self.update_template(list(map(_warp_masked_image, inputs, fields)))
        return [build_deformation(field, grid) for field in fields]

    def _estimate_displacements(self, fixed: MaskedImage, moving: MaskedImage, spacing_mm: float) -> np.ndarray:
        if moving is fixed:
            return np.zeros((3, *fixed.image.shape), np.float32)
        # The files are axis-aligned, so that no tool's handling of oblique headers matters.
        grid = Grid(fixed.image.shape, build_affine(spacing_mm) @ RAS_AFFINE)
        files = {FIXED: fixed.image, FIXED_MASK: fixed.mask, MOVING: moving.image, MOVING_MASK: moving.mask}
        with TemporaryDirectory(prefix="regpipe-") as directory:
            for name, data in files.items():
                write_image(Path(directory, name), Volume(data, grid))
            return self.register_pair(Path(directory), grid)[::-1] / np.float32(spacing_mm)


def _warp_masked_image(masked: MaskedImage, displacements: np.ndarray) -> MaskedImage:
    image, mask = warp_channels(np.stack([masked.image, masked.mask]), displacements)
    return MaskedImage(image, mask > 0.5)
