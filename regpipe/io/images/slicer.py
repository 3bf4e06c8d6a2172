"""The segments of a 3D Slicer .seg.nrrd file. Overlapping segments are stored in separate layers."""

import re
from collections.abc import Mapping

import numpy as np

from regpipe.core.grid import Grid
from regpipe.errors import InputError
from regpipe.io.images.structures import Structures


def has_segments(metadata: Mapping[str, str]) -> bool:
    return any(re.match(r"Segment(ation|\d+)_", key) for key in metadata)


def split_segments(layers: np.ndarray, grid: Grid, metadata: Mapping[str, str]) -> Structures | None:
    """The segments in (n, *grid.shape) `layers`. None if the NRRD key/value pairs `metadata` do not describe them."""
    if not has_segments(metadata):
        return None
    if any(key.endswith("Representation") and value.startswith("Fractional") for key, value in metadata.items()):
        raise InputError("is a fractional Slicer labelmap; make the binary labelmap its source representation")
    if layers.size == 1:  # the placeholder of an empty segmentation, whose value has no meaning
        layers = np.zeros_like(layers)
    indices = sorted({int(match[1]) for key in metadata if (match := re.match(r"Segment(\d+)_", key))})
    # Before Slicer 4.11 each segment had its own layer, and neither of these keys.
    addresses = [
        (int(metadata.get(f"Segment{index}_Layer", index)), int(metadata.get(f"Segment{index}_LabelValue", 1)))
        for index in indices
    ]
    for layer_index, layer in enumerate(layers):
        if not np.isin(layer, [0, *(value for index, value in addresses if index == layer_index)]).all():
            return None  # another program changed the voxels, and copied the header
    values = [value for _, value in addresses]
    numbers = values if len(set(values)) == len(values) else range(1, len(values) + 1)
    segments = dict(zip(numbers, addresses, strict=True))

    def read_fractions(numbers: list[int]) -> tuple[np.ndarray, Grid]:
        masks = np.zeros((len(numbers), *grid.shape), bool)
        for mask, (layer_index, value) in zip(masks, map(segments.__getitem__, numbers), strict=True):
            if layer_index < len(layers):
                np.equal(layers[layer_index], value, out=mask)
            elif layers.size > 1:
                raise InputError(f"has {len(layers)} layers, but a segment is in layer {layer_index}")
        return masks, grid

    names = [metadata.get(f"Segment{index}_Name", "") for index in indices]
    return Structures(dict(zip(numbers, names, strict=True)), read_fractions)
