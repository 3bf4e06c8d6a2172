"""The cohort's maps as axial slices over the ICBM template."""

from collections.abc import Mapping
from io import BytesIO
from typing import NamedTuple

import numpy as np
from PIL import Image

from regpipe.core.affine import build_affine
from regpipe.core.grid import Grid
from regpipe.core.resampling import resample_volume
from regpipe.core.volume import Volume
from regpipe.io.icbm import load_t1
from regpipe.report.page import encode_data_url, format_number

SLICE_POSITIONS_MM = range(-30, 61, 10)
COLUMN_COUNT = 5

# Slices run superior, rows posterior and columns left: the radiological convention.
_GRID = Grid(
    (len(SLICE_POSITIONS_MM), 192, 160),
    build_affine([-1, -1, SLICE_POSITIONS_MM.step], [80, 79, SLICE_POSITIONS_MM.start])[:, [2, 1, 0, 3]],
)
_SEQUENTIAL = np.array([(70, 70, 70), (190, 40, 30), (250, 140, 20), (255, 240, 120)])
_DIVERGING = np.array([(120, 220, 255), (30, 100, 230), (70, 70, 70), (220, 50, 30), (255, 210, 90)])
_MAPS = {
    "infiltration_frequency": ("Infiltration", "Fraction of patients in whom the tissue became tumor", _SEQUENTIAL),
    "mean_log_jacobian_per_year": ("Change in local volume", "Mean ln(later / first volume) per year", _DIVERGING),
}
MAP_NAMES = tuple(_MAPS)


class MapFigure(NamedTuple):
    """`url` has the slices in rows of `COLUMN_COUNT`. The color bar's `colors` and `ticks` are evenly spaced."""

    name: str
    title: str
    unit: str
    url: str
    colors: list[str]
    ticks: list[str]


def build_map_figures(maps: Mapping[str, Volume]) -> list[MapFigure]:
    """`maps` are in ICBM space, by one of `MAP_NAMES`."""
    return [_build_figure(name, volume) for name, volume in maps.items()]


def _build_figure(name: str, volume: Volume) -> MapFigure:
    title, unit, colors = _MAPS[name]
    values, template = (resample_volume(image, _GRID).data for image in (volume, load_t1()))
    limit = float(abs(volume.data).max()) or 1
    stops = np.linspace(-limit if colors is _DIVERGING else 0, limit, len(colors))
    overlay = np.stack([np.interp(values, stops, channel) for channel in colors.T], axis=-1)
    opacity = (4 * abs(values) / limit).clip(0, 1)[..., None]
    slices = (opacity * overlay + (1 - opacity) * 170 * template[..., None]).astype(np.uint8)
    _, height, width = _GRID.shape
    mosaic = slices.reshape(-1, COLUMN_COUNT, height, width, 3).swapaxes(1, 2).reshape(-1, COLUMN_COUNT * width, 3)
    Image.fromarray(mosaic).save(buffer := BytesIO(), "png")
    ticks = [format_number(tick, "z.2g") for tick in np.linspace(stops[0], limit, 3)]
    url = encode_data_url(buffer.getvalue(), "image/png")
    return MapFigure(name, title, unit, url, [f"#{bytes(color.tolist()).hex()}" for color in colors], ticks)
