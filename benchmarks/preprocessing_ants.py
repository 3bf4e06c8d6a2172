"""The antspyx side of preprocessing.py, which runs this in ANTs' environment.

Reads the volumes in input.npz, each with its LPS affine, and writes the result of the named function to output.npy.
"""

import sys
from time import perf_counter, process_time

import ants
import numpy as np


def read_image(name: str) -> ants.ANTsImage:
    with np.load("input.npz") as arrays:
        data, affine = arrays[name].astype(np.float32), arrays[f"{name}_affine"]
    spacing = np.linalg.norm(affine[:3, :3], axis=0)
    return ants.from_numpy(data, tuple(affine[:3, 3]), tuple(spacing), affine[:3, :3] / spacing)


def register_affine() -> list[float]:
    """The 9 matrix elements, the translation and the center of the map from fixed to moving LPS points."""
    result = ants.registration(read_image("fixed"), read_image("moving"), "Affine", outprefix="./")
    transform = ants.read_transform(result["fwdtransforms"][0])
    return [*transform.parameters, *transform.fixed_parameters]


def time_preprocessing() -> list[float]:
    """Wall and CPU seconds of N4, an affine registration to the template, and resampling its brain mask."""
    scan, template, brain_mask = map(read_image, ("scan", "template", "brain_mask"))
    wall_start, cpu_start = perf_counter(), process_time()
    corrected = ants.n4_bias_field_correction(scan)
    result = ants.registration(template, corrected, "Affine", outprefix="./")
    ants.apply_transforms(corrected, brain_mask, result["invtransforms"], "nearestNeighbor", whichtoinvert=[True])
    return [perf_counter() - wall_start, process_time() - cpu_start]


if __name__ == "__main__":
    np.save("output.npy", {"register_affine": register_affine, "time_preprocessing": time_preprocessing}[sys.argv[1]]())
