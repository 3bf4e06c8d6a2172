"""Reading the folds, channels, labels and plans of an nnU-Net v2 model directory."""

import json
import re
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any

from regpipe.errors import InputError

LAYOUT_HINT = "an nnU-Net v2 model is the directory that holds dataset.json, plans.json and fold_*/checkpoint_final.pth"

# Matched against a lowercase channel name without spaces and punctuation.
_CONTRAST_PATTERNS = {
    "flair": r"(t2w?)?flair|t2f|fla",
    "t1ce": r"t1w?(c|ce|gd|gad|km|post|contrast|postcontrast)|(c|ce|gd|post)t1w?",
    "t1": r"t1w?(n|pre|native|precontrast|weighted)?",
    "t2": r"t2(w|weighted)?",
}
# Searched for in a lowercase label name with single spaces between words.
_TUMOR_PATTERN = (
    r"tumou?r|gli(oma|oblastoma)|lesion|edema|necro|enhanc|cyst|infiltrat|hyperintens|abnormal|flair change"
    r"|\b(core|gbm|gtv|wt|tc|et|ed|at|ncr|net|netc|snfh)\b"
)
_NON_TUMOR_PATTERN = (
    r"cavit|resect|ventric|matter|skull|\bnon? ?(tumou?r|lesion)|^brain$"
    r"|\b(background|empty|unused|healthy|normal|rc|csf|gm|wm)\b"
)
# By key in plans.json: the names that nnU-Net may import and call. It would accept any function, such as os.system.
_IMPORT_PATTERNS = {
    "network_class_name": r"dynamic_network_architectures\.architectures\.\w+\.\w*UNet\w*",
    "preprocessor_name": r"\w*Preprocessor\w*",
    "normalization_schemes": r"\w*Normalization\w*",
    "image_reader_writer": r"\w+IO\w*",
    "label_manager": r"\w*LabelManager\w*",
    **{f"resampling_fn_{kind}": r"resample_\w+|no_resampling_hack" for kind in ("data", "seg", "probabilities")},
}
_LAYER_PATTERN = (
    r"torch\.nn\.(modules\.[a-z]+\.)?((Conv|Dropout|[A-Za-z]+Norm)(\dd)?|[A-Za-z]+LU6?|Mish|Identity)"
    r"|dynamic_network_architectures\.building_blocks\.residual\.(BasicBlockD|BottleneckD)"
)


def list_folds(directory: Path) -> list[str]:
    """The numbered folds, which nnU-Net averages, or else the one trained on all data."""
    names = [path.name.removeprefix("fold_") for path in directory.glob("fold_*") if path.is_dir()]
    folds = sorted(filter(str.isdecimal, names), key=int) or [name for name in names if name == "all"]
    if not folds:
        raise InputError(f"{directory}: has no fold; {LAYOUT_HINT}")
    return folds


def read_contrasts(directory: Path) -> tuple[str, ...]:
    """The contrast of each channel."""
    path, dataset = _read_dataset(directory)
    names = dataset.get("channel_names") or dataset.get("modality")
    if not isinstance(names, dict) or set(names) != set(map(str, range(len(names)))):
        raise InputError(f"{path}: channel_names must name the channels 0, 1 and so on")
    contrasts = [_parse_contrast(str(names[str(channel)]), path) for channel in range(len(names))]
    if repeated := {contrast for contrast in contrasts if contrasts.count(contrast) > 1}:
        raise InputError(f"{path}: several channels map to {min(repeated)}, but a session has one image per contrast")
    return tuple(contrasts)


def read_non_tumor_labels(directory: Path) -> list[int]:
    """The non-zero label values that are not tumor, such as a resection cavity."""
    path, dataset = _read_dataset(directory)
    names = _parse_label_names(dataset, path)
    is_tumor = {value: _is_tumor(name, path, is_only_label=len(names) == 1) for value, name in names.items()}
    if not any(is_tumor.values()):
        raise InputError(f"{path}: none of its labels is a tumor")
    return [value for value in names if not is_tumor[value]]


def check_plans(directory: Path) -> None:
    """Raise an InputError if plans.json makes nnU-Net import anything but its own components and torch's layers.

    A checkpoint's trainer name needs no check: nnU-Net accepts only an installed subclass of its trainer.
    """
    path = directory / "plans.json"
    items = list(_iterate_items(json.loads(path.read_bytes())))
    rules = list(_IMPORT_PATTERNS.items())
    for keys in (value for key, value in items if key == "_kw_requires_import"):
        if not isinstance(keys, list):
            raise InputError(f"{path}: _kw_requires_import must be a list")
        rules += [(key, _LAYER_PATTERN) for key in keys]
    for (key, value), (rule_key, pattern) in product(items, rules):
        for name in value if isinstance(value, list) else [value]:
            if key == rule_key and name is not None and not re.fullmatch(pattern, str(name)):
                raise InputError(f"{path}: {key} {name!r} is not a known nnU-Net component, and could run code")


def _iterate_items(value: object) -> Iterator[tuple[str, Any]]:
    """The items of nested dictionaries, at any depth, since configurations inherit from each other."""
    for key, child in value.items() if isinstance(value, dict) else ():
        yield key, child
        yield from _iterate_items(child)


def _read_dataset(directory: Path) -> tuple[Path, dict[str, Any]]:
    path = directory / "dataset.json"
    return path, json.loads(path.read_bytes())


def _parse_contrast(name: str, path: Path) -> str:
    for contrast, pattern in _CONTRAST_PATTERNS.items():
        if re.fullmatch(pattern, re.sub(r"[\s_.-]", "", name.lower())):
            return contrast
    raise InputError(f"{path}: channel {name!r} is not a known contrast; if it is FLAIR, T1, T1ce or T2, rename it")


def _parse_label_names(dataset: dict[str, Any], path: Path) -> dict[int, str]:
    """A region-based model writes its regions in order, with the values in regions_class_order."""
    try:
        labels = {name: value if isinstance(value, list) else [value] for name, value in dataset["labels"].items()}
        regions = {name: list(map(int, values)) for name, values in labels.items() if name != "ignore"}
        regions = {name: values for name, values in regions.items() if any(values)}
        has_regions = any(len(values) > 1 for values in regions.values())
        order = dataset["regions_class_order"] if has_regions else (values[0] for values in regions.values())
        pairs = list(zip(map(int, order), regions, strict=True))
    except (AttributeError, KeyError, TypeError, ValueError):
        raise InputError(
            f"{path}: labels must map names to numbers, or to regions with a regions_class_order"
        ) from None
    names: dict[int, str] = {}
    for value, name in pairs:
        names[value] = f"{names[value]} or {name}" if value in names else name
    return names


def _is_tumor(name: str, path: Path, is_only_label: bool) -> bool:
    """A tumor model's only label is tumor, unless its name matches `_NON_TUMOR_PATTERN`."""
    words = " ".join(re.split(r"[\W_]+", name.lower())).strip()
    is_non_tumor = bool(re.search(_NON_TUMOR_PATTERN, words))
    is_tumor = bool(re.search(_TUMOR_PATTERN, re.sub(_NON_TUMOR_PATTERN, "", words)))
    if is_tumor == is_non_tumor and (is_non_tumor or not is_only_label):
        raise InputError(
            f"{path}: it is unclear whether label {name!r} is tumor; rename it there, "
            "for instance to 'tumor 2', 'cavity' or 'healthy'"
        )
    return not is_non_tumor
