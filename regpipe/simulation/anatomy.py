"""The input of a simulated resection: a real or template brain with a glioma, in four contrasts."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from regpipe.core.affine import build_affine
from regpipe.core.filters import smooth_volume
from regpipe.core.grid import Grid
from regpipe.core.kernels.cpu.holes import fill_holes
from regpipe.core.resampling import resample_volume
from regpipe.core.volume import Volume, find_bounding_box
from regpipe.data.contrasts import CONTRASTS
from regpipe.errors import InputError
from regpipe.io import icbm
from regpipe.io.images.reader import read_image
from regpipe.simulation import head
from regpipe.simulation.tumor import Tumor

_EDEMA_LABEL = 2
_MIN_TUMOR_ML = 5
_MARGIN_MM = 12
_DEEP_MM = 20
_CSF_PERCENT = 4
_TEMPLATE_SCALE = 0.92  # the template is larger than most heads


@dataclass(frozen=True, eq=False)
class Anatomy:
    """Arrays on one isotropic grid, which is centered on the origin.

    Attributes:
        images: By contrast, with deep normal tissue at 1, and the intensity of CSF outside the brain.
        depth: Millimeters below the brain's surface.
        lesion: The tumor with its edema.
        core: The tumor without it.
        csf: The mask of nearly pure CSF.
        csf_levels: By contrast, the intensity of pure CSF.
    """

    grid: Grid
    images: dict[str, np.ndarray]
    depth: np.ndarray
    lesion: np.ndarray
    core: np.ndarray
    csf: np.ndarray
    csf_levels: dict[str, float]

    @cached_property
    def ventricles(self) -> np.ndarray:
        return self.csf & (self.depth > _DEEP_MM)

    @cached_property
    def edges(self) -> np.ndarray:
        """Tissue with enough contrast on T2 for a rater to identify a landmark."""
        gradient = np.linalg.norm(np.gradient(smooth_volume(Volume(self.images["t2"], self.grid), 1).data), axis=0)
        tissue = (self.depth > 5) & ~self.csf & ~self.core
        return tissue & (gradient > np.median(gradient[tissue]))


def read_anatomy(directory: Path, voxel_mm: float) -> Anatomy:
    """From a BraTS segmentation case: skull-stripped images on one grid, and labels in which 2 is edema."""
    volumes = {name: read_image(_find_file(directory, name)) for name in (*CONTRASTS, "seg")}
    for name, volume in volumes.items():
        if not volume.grid.matches(volumes["flair"].grid):
            raise InputError(f"{_find_file(directory, name)}: does not lie on the grid of its FLAIR")
    labels = volumes.pop("seg")
    brain = fill_holes(volumes["flair"].data > 0)
    if brain.mean() > 0.8:
        raise InputError(f"{_find_file(directory, 'flair')}: must be skull-stripped, with 0 outside the brain")
    lesion = labels.with_data((labels.data > 0) & brain)
    if not _MIN_TUMOR_ML <= lesion.nonzero_ml < labels.with_data(brain).nonzero_ml / 2:
        raise InputError(
            f"{_find_file(directory, 'seg')}: marks {lesion.nonzero_ml:.1f} ml of the brain; "
            f"a tumor to resect needs at least {_MIN_TUMOR_ML} ml, and under half of the brain"
        )
    images = {name: volume.data for name, volume in volumes.items()}
    core = lesion.data & (labels.data != _EDEMA_LABEL)
    return _build_anatomy(labels.grid, voxel_mm, images, brain, lesion.data, core)


def simulate_template_anatomy(rng: np.random.Generator, voxel_mm: float) -> Anatomy:
    """The ICBM brain with a random tumor. It is far smoother than a real one."""
    grid, gray, white = icbm.load_brain_mask().grid, icbm.load_gray_matter().data, icbm.load_white_matter().data
    tumor, front_mm = Tumor.draw_random(rng), rng.uniform(22, 30)
    lesion_fractions = [tumor.compute_fraction(front_mm - depth_mm) for depth_mm in (0, 8, 12)]
    csf, texture = (1 - gray - white).clip(0), 1 + 0.04 * head.draw_texture(rng, grid, 4)
    images = {}
    for name, (csf_level, gray_level, *lesion_levels) in head.TISSUE_INTENSITIES.items():
        image = white + gray_level * gray + csf_level * csf
        for fraction, level in zip(lesion_fractions, lesion_levels, strict=True):
            image += fraction * (level - image)
        images[name] = image * texture
    brain = icbm.load_brain_mask().data
    lesion, core = ((fraction > 0.5) & brain for fraction in lesion_fractions[:2])
    return _build_anatomy(grid.transform(build_affine(_TEMPLATE_SCALE)), voxel_mm, images, brain, lesion, core)


def _find_file(directory: Path, name: str) -> Path:
    paths = [path for suffix in (".nii", ".nii.gz") for path in directory.glob(f"*{name}{suffix}")]
    if len(paths) != 1:
        raise InputError(f"{directory}: needs one file whose name ends in {name}.nii.gz, and has {len(paths)}")
    return paths[0]


def _build_anatomy(
    source: Grid,
    voxel_mm: float,
    images: dict[str, np.ndarray],
    brain: np.ndarray,
    lesion: np.ndarray,
    core: np.ndarray,
) -> Anatomy:
    box = source.enclose_points(source.crop(find_bounding_box(brain)).get_corners(), _MARGIN_MM).with_spacing(voxel_mm)
    grid = box.transform(build_affine(shift=-box.get_corners().mean(axis=1)))

    def resample_array(data: np.ndarray) -> np.ndarray:
        # The blur also removes much of the scan's own noise, which both sessions would share.
        return resample_volume(smooth_volume(Volume(data, source), voxel_mm / 2), box).data

    brain_fraction = resample_array(brain)
    depth = head.compute_depth(Volume(brain_fraction, grid)).data
    lesion, core = resample_array(lesion) > 0.5, resample_array(core) > 0.5
    normal = (brain_fraction > 0.99) & ~lesion
    images = {name: resample_array(image * brain) for name, image in images.items()}
    images = {name: image / np.median(image[normal & (depth > _DEEP_MM)]) for name, image in images.items()}
    csf_score = np.minimum(images["t2"] - 1, 1 - np.maximum(images["flair"], images["t1ce"]))
    csf = normal & (csf_score > np.percentile(csf_score[normal], 100 - _CSF_PERCENT))
    levels = {name: float(np.percentile(image[csf], 85 if name == "t2" else 15)) for name, image in images.items()}
    images = {name: image + (1 - brain_fraction) * levels[name] for name, image in images.items()}
    return Anatomy(grid, images, depth, lesion, core, csf, levels)
