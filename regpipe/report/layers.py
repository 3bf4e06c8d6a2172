"""Volumes as sprites, which static/layers.js samples: all slices of a volume, tiled in one image."""

import math
from io import BytesIO
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from regpipe.core.affine import build_affine
from regpipe.core.grid import Grid
from regpipe.core.volume import Volume
from regpipe.report.page import encode_data_url

_FORMAT_OPTIONS: dict[str, dict[str, Any]] = {"jpeg": {"quality": 70, "optimize": True}, "png": {"compress_level": 3}}
_MAX_MASK_VOXELS = 8_000_000  # twice a brain's bounding box at 1 mm


class Layer(NamedTuple):
    """`url` holds the slices of a uint8 volume on `grid`, in rows of `column_count`. `zero` is the level outside it."""

    url: str
    grid: Grid
    column_count: int
    zero: int

    def describe(self, to_world: np.ndarray) -> dict[str, object]:
        """For static/layers.js. `to_world` is the 4x4 map from the viewer's indices to RAS mm in the layer's space."""
        matrix = (self.grid.inverse @ to_world)[:3].round(5).tolist()
        shape, column_count = self.grid.shape, self.column_count
        return {"url": self.url, "shape": shape, "columnCount": column_count, "zero": self.zero, "matrix": matrix}


def encode_image(image: Volume, black: float, white: float, visible: np.ndarray) -> Layer:
    """Lossy, and black outside `visible`."""
    return _encode_layer(image.with_data(_quantize(image.data, black, white) * visible), 0, "jpeg")


def encode_signed(volume: Volume, limit: float, *, is_lossless: bool = False) -> Layer:
    """Values from -`limit` to `limit`, as the levels from 1 to 255."""
    levels = _quantize(volume.data, -limit * 128 / 127, limit)
    return _encode_layer(volume.with_data(levels), 128, "png" if is_lossless else "jpeg")


def encode_mask(mask: Volume) -> Layer:
    """Lossless, as the levels 0 and 255."""
    return _encode_layer(limit_voxel_count(mask, _MAX_MASK_VOXELS), 0, "png")


def limit_voxel_count(volume: Volume, max_count: float) -> Volume:
    """Subsample the finest axes first."""
    strides = np.ones(3, int)
    while np.prod(volume.grid.shape / strides) > max_count:
        strides[(volume.grid.spacing * strides).round(2).argmin()] += 1
    return volume.subsample(strides)


def _quantize(values: np.ndarray, black: float, white: float) -> np.ndarray:
    levels = values * np.float32(scale := 255 / (white - black or 1))
    levels += np.float32(0.5 - black * scale)
    return levels.clip(0, 255, out=levels).astype(np.uint8)


def _encode_layer(volume: Volume, zero: int, image_format: str) -> Layer:
    """A border of `zero` is added, so that interpolation needs no special case at the edges."""
    slice_count, height, width = shape = tuple(size + 2 for size in volume.grid.shape)
    column_count = math.isqrt(slice_count)
    tiles = np.full((math.ceil(slice_count / column_count) * column_count, height, width), zero, volume.data.dtype)
    tiles[1 : slice_count - 1, 1:-1, 1:-1] = volume.data
    sprite = tiles.reshape(-1, column_count, height, width).swapaxes(1, 2).reshape(-1, column_count * width)
    buffer = BytesIO()
    Image.fromarray(sprite).save(buffer, image_format, **_FORMAT_OPTIONS[image_format])
    grid = Grid(shape, volume.grid.affine @ build_affine(shift=[-1, -1, -1]))
    return Layer(encode_data_url(buffer.getvalue(), f"image/{image_format}"), grid, column_count, zero)
