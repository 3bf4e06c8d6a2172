"""What a result stores about each session, so that it can be measured again without its input masks."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from regpipe.core.resampling import resample_volume
from regpipe.core.volume import Volume
from regpipe.data.label_schemes import parse_label_scheme
from regpipe.data.session import MAP_DTYPES, Session
from regpipe.io.images.nifti import write_image, write_quantized
from regpipe.io.images.reader import read_volume

_OWN_GRID_DTYPES = {"tissue_labels": np.int32, **MAP_DTYPES}


def build_session_writers(session: Session) -> dict[str, Callable[[Path], None]]:
    """A writer for each volume in the session's own space, by its key in the manifest."""
    volumes = {"brain_mask": session.brain_mask, "tumor_mask": session.tumor_labels or session.tumor_mask}
    volumes |= {key: getattr(session, key) for key in _OWN_GRID_DTYPES}
    writers: dict[str, Callable[[Path], None]] = {
        key: partial(write_image, volume=volume) for key, volume in volumes.items() if volume
    }
    if session.corrected_image:
        writers["corrected"] = partial(write_quantized, volume=session.corrected_image)
    return writers


def describe_session(session: Session) -> dict[str, Any]:
    """The metadata that `read_stored_session` needs, for the manifest's `visits`."""
    return {
        "label_scheme": session.label_scheme and session.label_scheme.name,
        "tissue_names": list(session.tissue_names.items()),
        "landmarks": session.landmarks,
    }


def describe_checks(session: Session) -> dict[str, Any]:
    """What the quality checks found, for the manifest's `visits`. The factors are along the file's i, j and k."""
    return {
        "detected_contrast": session.detected_contrast,
        "spacing_factors": session.spacing_factors[::-1],
        "measurements": session.measurements,
    }


def restore_checks(session: Session, visit: Mapping[str, Any]) -> Session:
    """The inverse of `describe_checks`. A result of 0.1.0 has none of its keys."""
    return replace(
        session,
        detected_contrast=visit.get("detected_contrast"),
        spacing_factors=tuple(visit.get("spacing_factors", session.spacing_factors))[::-1],
        measurements=visit.get("measurements", {}),
    )


def read_stored_session(session: Session, paths: Mapping[str, Path], visit: Mapping[str, Any]) -> Session:
    """Add what `build_session_writers` wrote to `paths` to a session that has only its image."""
    grid = session.image.grid

    def read_on_grid(key: str, dtype: type) -> Volume:
        volume = _read_as(paths[key], dtype)  # on another grid if the result's copy of the image lost its shear
        return Volume(volume.data, grid) if volume.grid.matches(grid) else resample_volume(volume, grid)

    volumes: dict[str, Any] = {
        key: _read_as(paths[key], dtype) for key, dtype in _OWN_GRID_DTYPES.items() if key in paths
    }
    landmarks = visit["landmarks"]
    session = replace(
        session,
        brain_mask=read_on_grid("brain_mask", bool),
        corrected_image=read_on_grid("corrected", np.float32) if "corrected" in paths else None,
        tissue_names=dict(visit["tissue_names"]),
        landmarks=landmarks and {name: np.array(point) for name, point in landmarks.items()},
        **volumes,
    )
    if "tumor_mask" not in paths:
        return session
    labels, scheme = read_on_grid("tumor_mask", np.int16), visit["label_scheme"]
    if scheme or labels.data.max() > 1:
        return session.with_tumor_labels(labels, scheme and parse_label_scheme(scheme))
    return replace(session, tumor_mask=labels.with_data(labels.data != 0))


def _read_as(path: Path, dtype: type) -> Volume:
    volume = read_volume(path)
    return volume.with_data(volume.data.astype(dtype, copy=False))
