"""The names and the JSON sidecars of BIDS images."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from regpipe.io.validation import ValidationErrors, describe_missing_file

_EXTENSION = re.compile(r"\.(nii|nii\.gz|json)$")


@dataclass(frozen=True)
class BidsName:
    """A file's name, as in sub-01_ce-gd_T1w_Eq_1.nii.

    Attributes:
        entities: The values by key, such as {"sub": "01", "ce": "gd"}.
        suffix: The first part that is no entity.
        remainder: What follows the suffix, such as "Eq_1". Converters append it, and BIDS allows none.
    """

    path: Path
    entities: dict[str, str]
    suffix: str
    remainder: str


def parse_name(path: Path) -> BidsName:
    parts = _EXTENSION.sub("", path.name).split("_")
    suffix, *remainder = [part for part in parts if "-" not in part] or [""]
    entities = dict(part.split("-", 1) for part in parts if "-" in part)
    return BidsName(path, entities, suffix, "_".join(remainder))


def list_images(directory: Path) -> list[BidsName]:
    """Links keep their own names, and are listed even if git-annex has not fetched their targets."""
    return [parse_name(path) for path in sorted([*directory.glob("sub-*.nii"), *directory.glob("sub-*.nii.gz")])]


def read_sidecar(image: BidsName, errors: ValidationErrors) -> dict[str, Any]:
    """The metadata of an image in sub-*/ses-*/anat/, with what it inherits from the levels above."""
    metadata: dict[str, Any] = {}
    for directory in reversed(image.path.parents[:4]):
        for name in sorted(map(parse_name, directory.glob(f"*{image.suffix}.json")), key=lambda n: len(n.entities)):
            is_hidden = name.path.name.startswith(".")
            if not is_hidden and name.suffix == image.suffix and name.entities.items() <= image.entities.items():
                metadata |= _read_json(name.path, errors)
    return metadata


def _read_json(path: Path, errors: ValidationErrors) -> dict[str, Any]:
    try:
        if isinstance(content := json.loads(path.read_bytes(), strict=False), dict):
            return content
        errors.add(path, "is not a JSON object")
    except FileNotFoundError:
        errors.add(path, describe_missing_file(path))
    except OSError as error:
        errors.add(path, f"cannot be read ({error.strerror})")
    except ValueError as error:
        errors.add(path, f"is not valid JSON ({error})")
    return {}
