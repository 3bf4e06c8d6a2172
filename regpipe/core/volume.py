"""An image with its geometry."""

from dataclasses import dataclass, replace

import numpy as np

from regpipe.core.affine import apply_affine, build_affine
from regpipe.core.grid import Box, Grid


@dataclass(frozen=True, eq=False)
class Volume:
    """`data` has the grid's shape: float32 for intensities, bool for masks, int32 for labels."""

    data: np.ndarray
    grid: Grid

    def with_data(self, data: np.ndarray) -> "Volume":
        return replace(self, data=data)

    def crop(self, box: Box) -> "Volume":
        return Volume(np.ascontiguousarray(self.data[box]), self.grid.crop(box))

    def crop_to_content(self) -> "Volume":
        """The bounding box of the non-zero voxels, or one voxel if there are none."""
        return self.crop(find_bounding_box(self.data) if self.data.any() else (slice(0, 1),) * 3)

    def subsample(self, strides: np.ndarray) -> "Volume":
        """A view of every `strides`-th voxel along each axis."""
        data = self.data[tuple(slice(None, None, stride) for stride in strides)]
        return Volume(data, Grid(data.shape, self.grid.affine @ build_affine(strides)))

    @property
    def nonzero_ml(self) -> float:
        """The volume of the non-zero voxels."""
        return np.count_nonzero(self.data) * self.grid.voxel_ml

    @property
    def centroid(self) -> np.ndarray:
        """The mean RAS position of the non-zero voxels."""
        return apply_affine(self.grid.affine, np.mean(np.nonzero(self.data), axis=1))


def find_bounding_box(mask: np.ndarray, margin: int = 0) -> Box:
    """The bounding box of a non-empty mask, padded by `margin` voxels and clipped to the array."""
    planes = np.flatnonzero(np.any(mask, axis=(1, 2)))
    projection = np.any(mask[planes[0] : planes[-1] + 1], axis=0)
    occupied = planes, np.flatnonzero(projection.any(axis=1)), np.flatnonzero(projection.any(axis=0))
    return tuple(
        slice(max(int(indices[0]) - margin, 0), min(int(indices[-1]) + 1 + margin, size))
        for indices, size in zip(occupied, mask.shape, strict=True)
    )
