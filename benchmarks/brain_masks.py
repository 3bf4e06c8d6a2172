"""How far the built-in brain mask of a degraded head departs from that of the intact one.

    python benchmarks/brain_masks.py DATA

DATA holds `longitudinal/SUBJECT/study*.nii.gz`, which are raw heads in axial slices.
"""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from scipy import ndimage

from regpipe.core.affine import apply_affine
from regpipe.core.filters import smooth_volume
from regpipe.core.resampling import resample_volume
from regpipe.core.threads import limit_threads
from regpipe.core.volume import Volume, find_bounding_box
from regpipe.errors import ImplausibleError
from regpipe.io.images.reader import read_image
from regpipe.preprocessing.brain_extraction.mask import extract_brain

type Degradation = Callable[[Volume, Volume], Volume]


def crop_head(head: Volume, brain: Volume, *ranges: tuple[float, float], thickness_mm: float = 6) -> Volume:
    """Keep these fractions of the brain's extent along the first array axes, in thick slices."""
    box = [slice(0, size) for size in head.grid.shape]
    for axis, (extent, fractions) in enumerate(zip(find_bounding_box(brain.data), ranges, strict=False)):
        start, stop = (round(extent.start + fraction * (extent.stop - extent.start)) for fraction in fractions)
        box[axis] = slice(max(start, 0), min(stop, head.grid.shape[axis]))
    cropped = head.crop(tuple(box))
    return smooth_volume(cropped, (thickness_mm / 3, 0, 0), cropped.grid.with_spacing((thickness_mm, 1, 1)))


def measure_site_distances(brain: Volume, direction: tuple[float, float, float], depth_mm: float = 0) -> np.ndarray:
    """Each voxel's distance in mm from the point `depth_mm` below the brain's surface in a RAS `direction`."""
    points, unit = (
        apply_affine(brain.grid.affine, np.nonzero(brain.data)),
        np.divide(direction, np.linalg.norm(direction)),
    )
    site = points[:, np.argmax(unit @ points)] - depth_mm * unit
    return np.linalg.norm(brain.grid.get_points().T - site, axis=-1).T


def fill_craniotomy(head: Volume, brain: Volume, intensity: float) -> Volume:
    """Replace 80 mm of skull with tissue or blood, whose `intensity` is relative to the brain's, up to the scalp."""
    is_skull = ~brain.data & (ndimage.distance_transform_edt(~brain.data, head.grid.spacing) < 12)
    is_filled = is_skull & (measure_site_distances(brain, (1, 0.3, 0.6)) < 40)
    return head.with_data(np.where(is_filled, intensity * np.median(head.data[brain.data]), head.data))


def add_cavity(head: Volume, brain: Volume, radius_mm: float) -> Volume:
    """A cavity as dark as CSF, which is open to the brain's surface."""
    is_cavity = brain.data & (measure_site_distances(brain, (-1, 0.5, 0.5), radius_mm / 3) < radius_mm)
    return head.with_data(np.where(is_cavity, 0.15 * np.median(head.data[brain.data]), head.data))


def define_crop(*ranges: tuple[float, float], thickness_mm: float = 6) -> Degradation:
    return lambda head, brain: crop_head(head, brain, *ranges, thickness_mm=thickness_mm)


DEGRADATIONS: dict[str, Degradation] = {
    "8 mm slices": define_crop(thickness_mm=8),
    "6 mm slices, middle 70%": define_crop((0.15, 0.85)),
    "6 mm slices, upper 55%": define_crop((0.45, 1.2)),
    "6 mm slices, lower 55%": define_crop((-0.2, 0.55)),
    "6 mm slices, middle 40%": define_crop((0.35, 0.75)),
    "6 mm slices, middle 30%": define_crop((0.4, 0.7)),
    "6 mm slices, upper 40%": define_crop((0.6, 1.2)),
    "6 mm slices, lower 40%": define_crop((-0.2, 0.4)),
    "6 mm slices, cut on all sides": define_crop((0.2, 0.9), (0.05, 0.95), (0.02, 0.98)),
    "Skull replaced by tissue": partial(fill_craniotomy, intensity=1),
    "Skull replaced by blood": partial(fill_craniotomy, intensity=1.8),
    "Open cavity, 40 mm": partial(add_cavity, radius_mm=20),
    "Open cavity, 60 mm": partial(add_cavity, radius_mm=30),
}


def measure_errors(head: Volume, brain: Volume, degrade: Degradation) -> tuple[float, float, float] | None:
    """Dice, and the ml that are missing and added. None if the degraded head is rejected."""
    try:
        mask = extract_brain(degrade(head, brain), None, "head")[0]
    except ImplausibleError as error:
        print(error)
        return None
    expected = resample_volume(brain, mask.grid).data
    dice = 2 * (mask.data & expected).sum() / (mask.data.sum() + expected.sum())
    return dice, mask.with_data(expected & ~mask.data).nonzero_ml, mask.with_data(mask.data & ~expected).nonzero_ml


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    paths = sorted(parser.parse_args().data.glob("longitudinal/*/study*.nii.gz"))
    print("| Head | Accepted | Lowest Dice | Most missing (ml) | Most added (ml) |\n| --- | --- | --- | --- | --- |")
    with limit_threads(1):
        heads = [(head := read_image(path), extract_brain(head, None, path.name)[0]) for path in paths]
        for name, degrade in DEGRADATIONS.items():
            errors = np.array([row for pair in heads if (row := measure_errors(*pair, degrade))]).reshape(-1, 3)
            dice, (missing_ml, added_ml) = errors[:, 0].min(initial=1), errors[:, 1:].max(axis=0, initial=0)
            print(f"| {name} | {len(errors)} of {len(heads)} | {dice:.3f} | {missing_ml:.0f} | {added_ml:.0f} |")


if __name__ == "__main__":
    main()
