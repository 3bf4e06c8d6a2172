"""Pairs of sessions across a resection, with known landmarks."""

import numpy as np

from regpipe.core.affine import apply_affine, build_affine
from regpipe.core.displacement import Deformation, DisplacementField
from regpipe.core.filters import upsample_volume
from regpipe.core.grid import Grid
from regpipe.core.kernels.backend import get_numpy_backend
from regpipe.core.resampling import warp_volume
from regpipe.core.velocity import VelocityFields
from regpipe.core.volume import Volume
from regpipe.data.session import Session
from regpipe.simulation.anatomy import Anatomy
from regpipe.simulation.head import draw_texture, draw_vector_field
from regpipe.simulation.scanner import acquire_image, draw_rigid_transform
from regpipe.simulation.surgery import Surgery

NEAR_LANDMARK_COUNT = 25
"""This many landmarks lie within `_NEAR_MM` of the cavity. They come first, and as many distant ones follow."""
_NEAR_MM = 30
_CONTROL_SPACING_MM = 3
_CONTRAST_OFFSET_MM = 0.2


def simulate_resection(anatomy: Anatomy, atlas: Grid, rng: np.random.Generator) -> list[Session]:
    """The baseline and the follow-up of a subject whose brain is `anatomy`, randomly deformed and mirrored.

    Both are roughly centered in `atlas`, and have the voxel size of `anatomy`. Tumor masks include edema and cavity.
    """
    atlas_grid = atlas.with_spacing(anatomy.grid.spacing[0])
    control_grid = anatomy.grid.with_spacing(max(_CONTROL_SPACING_MM, anatomy.grid.spacing[0]))
    surgery = Surgery.draw_random(anatomy, rng)
    landmarks = _draw_landmarks(surgery, rng)
    scaling = build_affine(rng.uniform(0.92, 1.02, 3) * [rng.choice([-1, 1]), 1, 1])
    shape_variation = 1.5 * draw_vector_field(rng, control_grid, 40)
    appearances = [(anatomy.images, anatomy.lesion), surgery.simulate_follow_up(rng)]
    sessions = []
    for (images, tumor), flow in zip(appearances, surgery.draw_velocities(control_grid, rng), strict=True):
        distortion = 0.4 * draw_vector_field(rng, control_grid, 40) + 0.15 * draw_vector_field(rng, control_grid, 14)
        velocity = (flow + (shape_variation + distortion) / control_grid.spacing[0]).astype(np.float32)
        (deformation,) = VelocityFields(velocity[None], control_grid, get_numpy_backend()).to_deformations()
        affine = _draw_atlas_affine(atlas_grid, rng) @ scaling
        sessions.append(_simulate_session(anatomy, images, tumor, landmarks, deformation, affine, atlas_grid, rng))
    return sessions


def _draw_landmarks(surgery: Surgery, rng: np.random.Generator) -> np.ndarray:
    """(3, n) points in unresected tissue. The near ones are densest at the cavity, and may lie in edema."""
    voxels = np.argwhere(surgery.anatomy.edges & (surgery.distance > 3))
    distance = surgery.distance[tuple(voxels.T)].astype(float)
    weights = [np.exp(-distance / 10) * (distance <= _NEAR_MM), distance > _NEAR_MM]
    selected = [rng.choice(voxels, NEAR_LANDMARK_COUNT, replace=False, p=weight / weight.sum()) for weight in weights]
    return apply_affine(surgery.anatomy.grid.affine, np.vstack(selected).T)


def _draw_atlas_affine(atlas_grid: Grid, rng: np.random.Generator) -> np.ndarray:
    """Each session is registered to the atlas separately, and scanners differ slightly in calibration."""
    rigid = draw_rigid_transform(rng, max_mm=2.5, max_degrees=2.5)
    affine = build_affine(shift=atlas_grid.get_corners().mean(axis=1)) @ rigid
    affine[:3, :3] += rng.normal(0, 0.004, (3, 3))
    return affine


def _simulate_session(
    anatomy: Anatomy,
    ideal_images: dict[str, np.ndarray],
    tumor: np.ndarray,
    source_landmarks: np.ndarray,
    deformation: Deformation,
    affine: np.ndarray,
    atlas_grid: Grid,
    rng: np.random.Generator,
) -> Session:
    box = atlas_grid.enclose_points(anatomy.grid.transform(affine).get_corners())
    inverse, grid = np.linalg.inv(affine), box.with_spacing(_CONTROL_SPACING_MM)
    to_anatomy = DisplacementField.from_function(lambda p: deformation.inverse(apply_affine(inverse, p)), grid)

    def warp_array(data: np.ndarray, offset: np.ndarray | float = 0) -> Volume:
        field = DisplacementField(to_anatomy.vectors + offset, to_anatomy.grid)
        return warp_volume(Volume(data, anatomy.grid), field, box)

    # The boundary of skull stripping varies between sessions.
    brain = warp_array(anatomy.depth + rng.uniform(-0.5, 1) + 0.6 * draw_texture(rng, anatomy.grid, 12) > 0).data
    images = {}
    for name, data in ideal_images.items():
        offset = 0 if name == "flair" else rng.normal(0, _CONTRAST_OFFSET_MM, (3, 1, 1, 1))
        image = warp_array(data.clip(0) ** rng.uniform(0.75, 1.3), offset)
        sliced = upsample_volume(acquire_image(image, _draw_slice_grid(box, rng), rng), box)
        images[name] = _pad_to_atlas(sliced.data.clip(1).astype(np.int16) * brain, box, atlas_grid)

    def transform_points(points: np.ndarray) -> np.ndarray:
        return apply_affine(affine, deformation.forward(points))

    landmarks = transform_points(source_landmarks)
    for _ in range(10):  # the two fields are not exact inverses, and the images follow `to_anatomy`
        landmarks += transform_points(source_landmarks) - transform_points(to_anatomy(landmarks))
    points = {str(number): point for number, point in enumerate(landmarks.T, start=1)}
    mask = _pad_to_atlas(warp_array(tumor).data & brain, box, atlas_grid)
    return Session("simulated", images.pop("flair"), tumor_mask=mask, landmarks=points, secondary_images=images)


def _draw_slice_grid(grid: Grid, rng: np.random.Generator) -> Grid:
    """A clinical protocol: isotropic voxels, or thick slices that are mostly axial."""
    voxel_mm = np.roll([rng.choice([1, 1, 3, 5]), 1, 1], rng.choice([0, 0, 0, 1, 2]))
    return grid.with_spacing(np.maximum(voxel_mm, grid.spacing))


def _pad_to_atlas(data: np.ndarray, box: Grid, atlas_grid: Grid) -> Volume:
    """Pad and crop `data` from `box` to `atlas_grid`, which has the same lattice."""
    offset = np.rint((atlas_grid.inverse @ box.affine)[:3, 3]).astype(int)
    end_padding = np.array(atlas_grid.shape) - offset - box.shape
    padded = np.pad(data, np.transpose([offset, end_padding]).clip(0))
    starts = (-offset).clip(0)
    return Volume(padded[tuple(map(slice, starts, starts + atlas_grid.shape))], atlas_grid)
