"""Reading a session's files, and validating that they belong together."""

from collections.abc import Callable, Collection, Mapping
from functools import partial

import numpy as np

from regpipe.core.resampling import resample_volume
from regpipe.core.volume import Volume
from regpipe.data.cohort import Date
from regpipe.data.contrasts import CONTRASTS, PRIMARY_CONTRAST, SECONDARY_CONTRASTS
from regpipe.data.label_schemes import parse_label_scheme
from regpipe.data.quality import QualityIssue
from regpipe.data.session import Session
from regpipe.errors import ImplausibleError, InputError
from regpipe.io.images.masks import LabelMap, MaskKind, ScanReference, read_label_map
from regpipe.io.images.reader import ImageSource, get_source_path, read_image
from regpipe.io.landmarks import read_landmarks
from regpipe.io.maps import add_maps
from regpipe.io.tumor_labels import add_tumor_labels

_MIN_FRACTION_ON_HEAD = 0.5
_MIN_BRAIN_TO_HEAD_RATIO = 1 / 8
_MAX_TUMOR_ML = 600  # less than any adult brain, and more than any lesion with its edema


def read_session(
    files: Mapping[str, ImageSource],
    *,
    name: str = "scan",
    label: str | None = None,
    date: Date | None = None,
    required_contrasts: Collection[str] = CONTRASTS,
    label_scheme: str | None = None,
    primary_column: str = PRIMARY_CONTRAST,
    prescribed_dose: float | None = None,
) -> Session:
    """Read a session, and resample its masks and labels to the grid of its primary image.

    Args:
        files: Paths or nibabel images, by samplesheet column. Secondary contrasts stay on their own grids.
        name: How error messages refer to a primary image that is given in memory.
        required_contrasts: Any other secondary contrast that cannot be read is dropped, with a quality issue.
        label_scheme: That of the tumor mask.
        prescribed_dose: That of the dose map.

    Raises:
        ImplausibleError: If a mask is readable, but its size or position is impossible.
        InputError: For any other invalid file.
    """
    paths = {column: path for column, source in files.items() if (path := get_source_path(source))}
    name = str(paths.get(primary_column, name))
    names = {column: str(paths.get(column, f"{column.replace('_', ' ')} of {name}")) for column in files}
    issues: list[QualityIssue] = []

    def add_warning(column: str, message: str) -> None:
        prefix = "" if column == primary_column else f"{column.replace('_', ' ')}: "
        issues.append(QualityIssue("input", prefix + message, session=label))

    def read_mask(column: str, kind: MaskKind) -> LabelMap:
        scan = ScanReference(files[primary_column], image.grid)
        return read_label_map(files[column], names[column], kind, scan, partial(add_warning, column))

    image = _read_contrast(files[primary_column], name, partial(add_warning, primary_column))
    head = image.with_data(image.data != 0)
    brain = tumor = tissue_labels = segmentation = None
    if "brain_mask" in files:
        brain = _build_brain_mask(read_mask("brain_mask", "brain").mask, names["brain_mask"], image, head)
        head = head.with_data(head.data | brain.data)  # a resection cavity may have been set to 0
    if "tumor_mask" in files:
        label_map = read_mask("tumor_mask", "tumor")
        segmentation = label_map.labels if label_scheme or label_map.implies_scheme else label_map.mask
        tumor = _build_tumor_mask(label_map.mask, names["tumor_mask"], brain, head)
        brain = brain and brain.with_data(brain.data | tumor.data)
    if "labels" in files:
        tissues = read_mask("labels", "labels").labels
        tissue_labels = _resample_to_head(tissues.with_data(tissues.data.astype(np.int32)), names["labels"], head)

    secondary_images = {}
    for contrast in (column for column in SECONDARY_CONTRASTS if column in files and column != primary_column):
        try:
            secondary_images[contrast] = _read_contrast(
                files[contrast], names[contrast], partial(add_warning, contrast)
            )
        except InputError as error:
            if contrast in required_contrasts:
                raise
            cause = str(error).removeprefix(f"{names[contrast]}: ")
            issues.append(QualityIssue("contrast", f"{contrast} is not used: {cause}", session=label))

    supplied = {"brain": brain, "tumor": tumor, "labels": tissue_labels}
    session = Session(
        name,
        image,
        brain,
        tumor,
        tissue_labels,
        landmarks=read_landmarks(paths["landmarks"]) if "landmarks" in files else None,
        primary_column=primary_column,
        secondary_images=secondary_images,
        sources={kind: "supplied" for kind, volume in supplied.items() if volume},
        paths={column: path.absolute() for column, path in paths.items()},
        label=label,
        date=date,
        issues=tuple(issues),
    )
    session = add_maps(session, files, prescribed_dose)
    scheme = parse_label_scheme(label_scheme) if label_scheme else None
    return add_tumor_labels(session, segmentation, scheme, names["tumor_mask"]) if segmentation else session


def _read_contrast(source: ImageSource, name: str, on_warning: Callable[[str], None]) -> Volume:
    image = read_image(source, name, on_warning)
    if image.data.min() == image.data.max():
        raise InputError(f"{name}: the image is empty (every voxel is {image.data.flat[0]:g})")
    return image


def _build_brain_mask(mask: Volume, name: str, image: Volume, head: Volume) -> Volume:
    if not mask.data.any():
        raise ImplausibleError(f"{name}: the brain mask is empty")
    brain, samples = _resample_to_head(mask, name, head, ImplausibleError), image.data[::2, ::2, ::2]
    head_ml = np.mean((samples > samples.mean()) & (samples != 0)) * image.data.size * image.grid.voxel_ml
    if brain.nonzero_ml < _MIN_BRAIN_TO_HEAD_RATIO * head_ml:
        raise ImplausibleError(
            f"{name}: {brain.nonzero_ml:.3g} ml is too small for the brain mask of a {head_ml:.0f} ml head"
        )
    return brain


def _build_tumor_mask(mask: Volume, name: str, brain: Volume | None, head: Volume) -> Volume:
    tumor = _resample_to_head(mask, name, head, ImplausibleError)
    if brain and tumor.data.any():
        overlap_ml = tumor.with_data(tumor.data & brain.data).nonzero_ml
        if not overlap_ml or overlap_ml > 0.9 * brain.nonzero_ml:
            raise ImplausibleError(f"{name}: the tumor mask {'fills' if overlap_ml else 'lies outside'} the brain mask")
    if tumor.nonzero_ml > _MAX_TUMOR_ML:
        raise ImplausibleError(f"{name}: {tumor.nonzero_ml:.0f} ml is too large for a tumor mask. Is it a brain mask?")
    return tumor


def _resample_to_head(volume: Volume, name: str, head: Volume, error_type: type[InputError] = InputError) -> Volume:
    """Resample a mask or label map to the grid of `head`. It must lie mostly on the head, or contain all of it."""
    resampled = Volume(volume.data, head.grid) if volume.grid.matches(head.grid) else resample_volume(volume, head.grid)
    overlap_ml = resampled.with_data(np.logical_and(resampled.data, head.data)).nonzero_ml
    if overlap_ml < _MIN_FRACTION_ON_HEAD * volume.nonzero_ml and overlap_ml < 0.9 * head.nonzero_ml:
        fraction = overlap_ml / volume.nonzero_ml
        raise error_type(f"{name}: misses its scan (only {fraction:.0%} of it lies on non-zero voxels)")
    return resampled
