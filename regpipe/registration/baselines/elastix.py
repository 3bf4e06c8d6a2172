"""Elastix's groupwise registration of a 4D stack (Huizinga et al., 2016), from the itk-elastix package."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from regpipe.core.displacement import Deformation
from regpipe.core.grid import Grid
from regpipe.core.kernels import cpu
from regpipe.core.progress import report_progress
from regpipe.core.tools import run_tool
from regpipe.data.methods import ELASTIX
from regpipe.data.stack import ImageStack
from regpipe.registration.baselines import worker
from regpipe.registration.baselines.displacements import build_deformation
from regpipe.registration.baselines.inputs import average_images, prepare_images

# Par0039 of Elastix's model zoo, as in its files for the abdomen.
_PAR0039 = {
    "Registration": "MultiResolutionRegistration",
    "Transform": "BSplineStackTransform",
    "HowToCombineTransforms": "Compose",
    "Metric": "PCAMetric2",
    "UseZeroAverageDisplacementConstraint": "true",
    "MovingImageDerivativeScales": "1 1 1 0",
    "Interpolator": "ReducedDimensionBSplineInterpolator",
    "BSplineInterpolationOrder": "1",
    "ResampleInterpolator": "FinalReducedDimensionBSplineInterpolator",
    "Resampler": "DefaultResampler",
    "FixedImagePyramid": "FixedSmoothingImagePyramid",
    "MovingImagePyramid": "MovingSmoothingImagePyramid",
    "NumberOfResolutions": "2",
    "ImagePyramidSchedule": "2 2 2 0 1 1 1 0",
    "Optimizer": "AdaptiveStochasticGradientDescent",
    "AutomaticParameterEstimation": "true",
    "ASGDParameterEstimationMethod": "Original",
    "MaximumNumberOfIterations": "1000",
    "ImageSampler": "RandomCoordinate",
    "NumberOfSpatialSamples": "2048",
    "NewSamplesEveryIteration": "true",
    "CheckNumberOfSamples": "true",
    "ErodeMask": "false",
    "RandomSeed": "1",
    "WriteResultImage": "false",
}


@dataclass(frozen=True)
class Elastix:
    """`overrides` replace parameters of Par0039. Images finer than `min_spacing_mm` are downsampled."""

    overrides: Mapping[str, str]
    min_spacing_mm: float = 1

    def __call__(self, stack: ImageStack) -> list[Deformation]:
        report_progress("Running Elastix")
        inputs, grid = prepare_images(stack, self.min_spacing_mm)
        images = np.stack([masked.image for masked in inputs])
        # A sample is used in every image, whichever frame of the mask it was drawn from.
        mask = np.broadcast_to(average_images(inputs).mask.astype(np.uint8), images.shape)
        parameters = json.dumps({name: value.split() for name, value in {**_PAR0039, **self.overrides}.items()})
        with TemporaryDirectory(prefix="regpipe-") as directory:
            input_path, output_path = Path(directory, "input.npz"), Path(directory, "splines.npz")
            np.savez(input_path, images=images, mask=mask, spacing=grid.spacing[0], parameters=parameters)
            command = [*ELASTIX.get_python_command(), worker.__file__, "elastix", input_path.name, output_path.name]
            run_tool("Elastix", command, Path(directory))
            with np.load(output_path) as splines:
                return [build_deformation(field, grid) for field in evaluate_bsplines(splines, grid)]


def evaluate_bsplines(splines: Mapping[str, np.ndarray], grid: Grid) -> np.ndarray:
    """(sessions, 3, *grid.shape) voxel displacements of a stack of cubic B-splines. transformix is much slower."""
    origins, steps, sizes = (splines[name][2::-1] for name in ("GridOrigin", "GridSpacing", "GridSize"))
    spacing, bases = grid.spacing[0], []
    for voxel_count, origin, step, size in zip(grid.shape, origins, steps, sizes, strict=True):
        distance = abs((spacing * np.arange(voxel_count)[:, None] - origin) / step - np.arange(size))
        bases.append((((2 - distance).clip(0) ** 3 - 4 * (1 - distance).clip(0) ** 3) / 6).astype(np.float32))
    coefficients = splines["TransformParameters"].reshape(-1, 3, *sizes.astype(int))[:, ::-1]
    return cpu.apply_separable(coefficients / spacing, bases)


PRESETS = {
    "quick": Elastix(
        {
            "FinalGridSpacingInPhysicalUnits": "16",
            "ImagePyramidSchedule": "1 1 1 0 0 0 0 0",
            "MaximumNumberOfIterations": "200",
            "NumberOfSamplesForExactGradient": "20000",
        },
        min_spacing_mm=2,
    ),
    "tuned": Elastix(
        {
            "FinalGridSpacingInPhysicalUnits": "8",
            "NumberOfResolutions": "3",
            "ImagePyramidSchedule": "2 2 2 0 2 2 2 0 1 1 1 0",
            "MaximumNumberOfIterations": "500",
            "NumberOfSpatialSamples": "4096",
        }
    ),
    "thesis": Elastix({"FinalGridSpacingInPhysicalUnits": "5"}),
}


def get_version() -> str:
    return ELASTIX.get_version("itk-elastix")
