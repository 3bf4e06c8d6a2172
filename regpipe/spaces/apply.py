"""`regpipe.apply`: transforming images and landmarks with a saved result."""

import os
from itertools import compress
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np

from regpipe.core.grid import Grid
from regpipe.core.labels import classify_volume
from regpipe.core.progress import logger
from regpipe.errors import InputError
from regpipe.io.images.nifti import to_nifti, write_nifti
from regpipe.io.images.reader import ImageSource, get_source_path, read_volume
from regpipe.io.landmarks import LANDMARK_COLUMNS, read_landmarks, write_landmarks
from regpipe.io.markups import MARKUPS_SUFFIXES
from regpipe.io.outputs import check_output_file, write_atomically
from regpipe.io.tables import read_other_columns
from regpipe.spaces.names import SpaceName
from regpipe.spaces.transform import Transform, open_transform

type AnyPath = str | os.PathLike[str]
type Points = dict[str, np.ndarray]

_TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".xlsx", *MARKUPS_SUFFIXES)
_MAX_LISTED_POINTS = 10


def apply(
    result: AnyPath,
    item: "ImageSource | None" = None,
    *,
    source: SpaceName,
    target: SpaceName,
    labels: bool | None = None,
    reference: "ImageSource | None" = None,
    out: AnyPath | None = None,
    save_transform: AnyPath | None = None,
) -> "nib.Nifti1Image | Points | None":
    """Transform an image, a label map or a table of points from one space of a saved result to another.

    Args:
        result: A result's directory, or its result.json.
        item: An image on any grid, or a table with the columns Landmark, X, Y, Z in LPS mm. `out` keeps its
            other columns.
        source: The space that `item` is in: "mean", "icbm", or a scan's number, session or file.
        target: The space to transform it to, named likewise.
        labels: Whether to use nearest-neighbor interpolation. By default this is inferred from the values, and an
            ambiguous volume is rejected.
        reference: An image in `target` whose grid the output takes. By default the target's own image.
        out: A file for the return value: .nii.gz or .nii for an image, .csv for points.
        save_transform: A .nii.gz file for the field with which ANTs resamples images in the same way.

    Returns:
        The image, or the points by name in RAS mm, or None without an `item`.

    Raises:
        InputError: Names the file or option, and the cause.
    """
    if item is None and (out is not None or save_transform is None):
        raise InputError("give an INPUT to transform, or --save-transform without --out")
    transform, path = open_transform(result, source, target), get_source_path(item)
    table = path if path and path.suffix.lower() in _TABLE_SUFFIXES else None
    inputs = [*transform.result.files, *filter(None, (path, get_source_path(reference)))]
    out_path = _validate_output_path(out, (".csv",) if table else (".nii.gz", ".nii"), inputs)
    field_path = _validate_output_path(save_transform, (".nii.gz",), inputs)
    if out_path and field_path and out_path.resolve() == field_path.resolve():
        raise InputError(f"{out}: --out and --save-transform must be different files")

    grid = None if reference is None else read_volume(reference).grid
    transformed: Any = None
    if table:
        transformed = _transform_landmarks(transform, table)
    elif item is not None:
        grid = grid or transform.read_target_grid()
        transformed = _transform_image(transform, item, grid, labels)
    if field_path:
        transform.save_field(field_path, grid)
    if out_path and table:
        is_markups = table.suffix.lower() in MARKUPS_SUFFIXES
        write_landmarks(out_path, transformed, () if is_markups else read_other_columns(table, LANDMARK_COLUMNS))
    elif out_path:
        _write_image(out_path, transformed)
    return transformed


def _validate_output_path(file: AnyPath | None, suffixes: tuple[str, ...], inputs: list[Path]) -> Path | None:
    if file is None:
        return None
    path = Path(file)
    if not path.name.endswith(suffixes):
        raise InputError(f"{path}: must name a file that ends in {' or '.join(suffixes)}")
    check_output_file(path, inputs)
    return path


def _transform_landmarks(transform: Transform, table: Path) -> Points:
    landmarks = read_landmarks(table)
    points = np.transpose(list(landmarks.values()))
    if outside := list(compress(landmarks, transform.find_extrapolated(points))):
        logger.warning(
            "%s: %d of %d points lie outside the registered region, and are extrapolated (%s). "
            "Are they in LPS mm, and in the space that --from names?",
            table,
            len(outside),
            len(landmarks),
            ", ".join(outside[:_MAX_LISTED_POINTS]) + ", ..." * (len(outside) > _MAX_LISTED_POINTS),
        )
    return dict(zip(landmarks, transform.points(points).T, strict=True))


def _transform_image(transform: Transform, image: ImageSource, grid: Grid, labels: bool | None) -> nib.Nifti1Image:
    volume, name = read_volume(image), get_source_path(image) or "image in memory"
    if labels is None:
        if (kind := classify_volume(volume.data)) == "ambiguous":
            raise InputError(
                f"{name}: its integer values could be labels or intensities; give --labels for nearest-neighbor "
                "interpolation, or --no-labels for linear (labels=True or False in Python)"
            )
        labels = kind == "labels"
        if labels:
            logger.info("%s: treated as labels, with nearest-neighbor interpolation; see --no-labels", name)
        else:
            logger.info("%s: treated as intensities, with linear interpolation; --labels keeps its values", name)
    transformed = transform.resample_image(volume, grid, labels=labels)
    if volume.data.any() and not transformed.data.any():
        logger.warning("%s: lies entirely outside the output grid. Is it in the space that --from names?", name)
    return to_nifti(transformed.data, grid)


def _write_image(path: Path, image: nib.Nifti1Image) -> None:
    if path.suffix == ".gz":
        write_nifti(path, image)
    else:
        with write_atomically(path) as temporary_path:
            nib.save(image, temporary_path)
