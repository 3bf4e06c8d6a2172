"""Finding a session's brain and lesion masks in a BIDS dataset and its derivatives."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from regpipe.io.bids.files import BidsName, list_images, read_sidecar
from regpipe.io.dataset_description import is_own_output
from regpipe.io.validation import ValidationErrors

_MANUAL_MASKS = Path("derivatives", "manual_masks")
_SUFFIXES = ("mask", "roi", "seg", "dseg")
_NATIVE_SPACES = ("orig", "native", "scanner", "flair")
# L and B are the specification's labels. Of several masks, those with the earliest of these labels are candidates.
_COLUMNS = {
    **dict.fromkeys(("tumor", "tumour", "wholetumor", "wt", "lesion", "lesions", "l"), "tumor_mask"),
    **dict.fromkeys(("brain", "b"), "brain_mask"),
}


def list_mask_sources(root: Path) -> list[list[Path]]:
    """The datasets that may hold masks, by priority: the manual masks, the raw data, then all other derivatives."""
    others = (path for path in sorted(root.glob("derivatives/*/")) if path != root / _MANUAL_MASKS)
    return [[root / _MANUAL_MASKS], [root], [path for path in others if not is_own_output(path)]]


def find_masks(sources: Sequence[Sequence[Path]], anat: Path, errors: ValidationErrors) -> dict[str, list[Path]]:
    """The candidates by samplesheet column, from the session's relative directory `anat` in each of the `sources`."""
    candidates: dict[str, list[Path]] = {}
    unused: list[tuple[BidsName, str]] = []
    for datasets in sources:
        is_derived = datasets is sources[-1]
        masks = []
        for mask, label in _list_masks([dataset / anat for dataset in datasets], errors):
            if is_derived and _COLUMNS.get(label) != "tumor_mask":  # a pipeline's brain mask fits its own reference
                continue
            if label not in _COLUMNS:
                unused.append((mask, "it is named neither label-tumor, label-lesion nor label-brain"))
            elif mask.entities.get("space", "orig").lower() in _NATIVE_SPACES:
                masks.append((mask, label))
            elif _COLUMNS[label] == "tumor_mask":
                unused.append((mask, "it is not in the scan's space"))
        for label, column in _COLUMNS.items():
            if paths := [mask.path for mask, mask_label in masks if mask_label == label]:
                candidates.setdefault(column, paths)
    for mask, cause in () if "tumor_mask" in candidates else unused:
        errors.add_warning(mask.path.parent, f"{mask.path.name} is not used as a mask: {cause}")
    return candidates


def _list_masks(directories: Sequence[Path], errors: ValidationErrors) -> Iterator[tuple[BidsName, str]]:
    """Each mask, with the lowercase label of what it shows."""
    for image in (image for directory in directories for image in list_images(directory)):
        suffix = image.suffix.lower()
        if suffix in ("lesion", "tumor", "tumour") or "lesion" in image.entities:  # as in _lesion-manual
            yield image, "lesion"
        elif suffix in _SUFFIXES or image.remainder.lower() in _SUFFIXES:
            names = [image.entities[key].lower() for key in ("label", "seg", "desc") if key in image.entities]
            if "label" not in image.entities:
                names = [name for name in names if name in _COLUMNS] or [_read_type(image, errors)]
            yield image, names[0]


def _read_type(mask: BidsName, errors: ValidationErrors) -> str:
    return str(read_sidecar(mask, errors).get("Type", "")).lower()
