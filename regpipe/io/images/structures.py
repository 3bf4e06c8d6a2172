"""Files with several structures, which may overlap: segments, regions of interest or channels."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from regpipe.core.grid import Grid
from regpipe.core.volume import Volume
from regpipe.errors import InputError

_SUM_TOLERANCE = 0.02  # for probabilities that were quantized to 8 bits
_MAX_LISTED_NAMES = 50


@dataclass(frozen=True)
class Structures:
    """A file's structures, whose voxels are computed on request.

    Attributes:
        names: By positive number. A structure without a name has "".
        read_fractions: For a list of numbers, each structure's fraction of each voxel, as (n, *grid.shape) booleans or
            floats, and their grid.
        are_compartments: Whether the format's structures are commonly parts of one whole, unlike a treatment plan's.
    """

    names: dict[int, str]
    read_fractions: Callable[[list[int]], tuple[np.ndarray, Grid]]
    are_compartments: bool = True

    def format_names(self) -> str:
        items = [f"{number} {name!r}" if name else str(number) for number, name in self.names.items()]
        return ", ".join(items[:_MAX_LISTED_NAMES]) + ", ..." * (len(items) > _MAX_LISTED_NAMES)

    def find_numbers(self, selection: Sequence[str]) -> list[int]:
        """The structures that `selection` names. An exact name takes precedence over a number and over letter case."""
        numbers = set()
        for text in selection:
            matches = (
                [number for number, name in self.names.items() if name == text != ""]
                or [number for number in self.names if str(number) == text]
                or [number for number, name in self.names.items() if name.casefold() == text.casefold() != ""]
            )
            if len(matches) != 1:
                count = f"{len(matches)} structures" if matches else "no structure"
                raise InputError(f"has {count} named {text!r}; give a name or number from: {self.format_names()}")
            numbers.update(matches)
        return sorted(numbers)

    def build_label_map(self, numbers: list[int]) -> Volume:
        """The structures' numbers as int32, where they fill half of a voxel. Of nested ones, the smallest is on top."""
        fractions, grid = self.read_fractions(numbers)
        labels, maximum = np.zeros(grid.shape, np.int32), np.zeros(grid.shape, fractions.dtype)
        for index in np.argsort(-fractions.sum(axis=(1, 2, 3)), kind="stable"):
            labels[(fractions[index] >= maximum) & (fractions[index] > 0)] = numbers[index]
            np.maximum(maximum, fractions[index], out=maximum)
        if fractions.dtype != bool:
            total = fractions.sum(axis=0)
            are_disjoint = total.max() <= 1 + _SUM_TOLERANCE
            labels *= (total if are_disjoint else maximum) >= 0.5
            if total.any() and not labels.any():
                raise InputError("no fractional value reaches 0.5, so the mask would be empty")
        return pad_thin_volume(Volume(labels, grid))


def split_channels(voxels: np.ndarray, grid: Grid) -> Volume | Structures:
    """A volume, or one structure per channel of `voxels`, (..., *grid.shape). NaN and infinity become 0."""
    channels = np.require(voxels.reshape(-1, *grid.shape), voxels.dtype.newbyteorder("="), ["C", "W"])
    if channels.dtype.kind == "f" and not np.isfinite([channels.min(), channels.max()]).all():
        channels = np.nan_to_num(channels, posinf=0, neginf=0)
    if len(channels) == 1:
        return pad_thin_volume(Volume(channels[0], grid))
    fractions = _convert_to_fractions(channels)
    names = dict.fromkeys(range(1, len(fractions) + 1), "")
    # The background channel of a one-hot or softmax output, or of inverted masks, is set on the array's faces.
    for number, channel in enumerate(fractions, 1):
        if np.mean([np.take(channel, [0, -1], axis).mean() for axis in range(3)]) > 0.5:
            del names[number]
    if not names:
        raise InputError("every channel is set at the edges of the array, so none is a compartment")
    return Structures(names, lambda numbers: (fractions[np.subtract(numbers, 1)], grid))


def pad_thin_volume(volume: Volume) -> Volume:
    """Pad a mask that was cropped to one slice, because interpolation needs two voxels along each axis."""
    if min(volume.grid.shape) > 1:
        return volume
    return Volume(np.pad(volume.data, 1), volume.grid.crop(tuple(slice(-1, size + 1) for size in volume.grid.shape)))


def _convert_to_fractions(channels: np.ndarray) -> np.ndarray:
    if all(((channel == 0) | (channel == max(channel.max(), 1))).all() for channel in channels):
        return channels != 0
    minimum, maximum = channels.min(), channels.max()
    scale = 255 if channels.dtype == np.uint8 and maximum > 127 else 1
    if minimum < -_SUM_TOLERANCE or maximum > scale + _SUM_TOLERANCE:
        raise InputError(
            f"contains {len(channels)} volumes with values of {minimum:g} to {maximum:g}, "
            "but each channel of a mask must be binary, or a probability"
        )
    return channels.astype(np.float32) / scale
