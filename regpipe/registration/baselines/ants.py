"""ANTs' SyN, from the antspyx package."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from regpipe.core.grid import Grid
from regpipe.core.tools import ANTS, run_tool
from regpipe.io.images.itk import read_field
from regpipe.registration.baselines import worker
from regpipe.registration.baselines.inputs import MaskedImage, average_images
from regpipe.registration.baselines.template import FIXED, FIXED_MASK, MOVING, MOVING_MASK, TemplateBuilder


@dataclass(frozen=True)
class Ants(TemplateBuilder):
    """`options` go to antsRegistration. `radius` is that of the cross-correlation window, in voxels."""

    options: str
    radius: int
    uses_masks: bool = True
    sharpens_template: bool = False

    def register_pair(self, work_directory: Path, grid: Grid) -> np.ndarray:
        metric = f"-m CC[{FIXED},{MOVING},1,{self.radius}]"
        masks = f"-x [{FIXED_MASK},{MOVING_MASK}]" if self.uses_masks else ""
        arguments = f"-d 3 --float 1 --verbose 1 --random-seed 1 -u 0 -o syn {metric} {self.options} {masks}"
        run_tool("ANTs", [*ANTS.get_python_command(), worker.__file__, "ants", *arguments.split()], work_directory)
        return read_field(work_directory / "syn0Warp.nii.gz")[0]

    def update_template(self, warped_images: list[MaskedImage]) -> MaskedImage:
        template = average_images(warped_images)
        if not self.sharpens_template:
            return template
        import SimpleITK as sitk  # noqa: N813

        sharpened = sitk.LaplacianSharpening(sitk.GetImageFromArray(template.image))
        return MaskedImage(sitk.GetArrayFromImage(sharpened), template.mask)


PRESETS = {
    "quick": Ants("-t SyN[0.25,9,0] -c [25x6,1e-6,8] -f 2x1 -s 0.5x0vox", radius=1, min_spacing_mm=2),
    "tuned": Ants("-t SyN[0.2,16,0] -c [60x25x4,1e-7,8] -f 4x2x1 -s 1.5x1x0.5vox", radius=1),
    # antsMultivariateTemplateConstruction2.sh of ANTs 2.3.5, which takes no masks, without N4 and its linear stages.
    "thesis": Ants(
        "-t SyN[0.1,3,0] -c [100x100x70x20,1e-9,10] -f 6x4x2x1 -s 3x2x1x0vox -w [0.01,0.99]",
        radius=4,
        uses_masks=False,
        sharpens_template=True,
        iteration_count=4,
        initial_template="mean",
    ),
}


def get_version() -> str:
    return ANTS.get_version("antspyx")
