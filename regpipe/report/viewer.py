"""The data of the slice viewer: each session's volumes in its own space, and the transform that the browser applies.

Points are indices of a 1 mm grid of the mean space whose axes run superior, anterior and right.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from regpipe.core.affine import apply_affine
from regpipe.core.grid import RAS_AFFINE
from regpipe.core.morphology import dilate_mask
from regpipe.core.resampling import resample_volume
from regpipe.core.threads import parallel_map
from regpipe.core.volume import Volume
from regpipe.data.contrasts import CONTRASTS
from regpipe.data.registration import RegisteredScan
from regpipe.data.session import Session
from regpipe.growth.study.tumor import list_points, list_session_tumors
from regpipe.report.layers import Layer, encode_image, encode_mask, encode_signed, limit_voxel_count
from regpipe.report.overview import Overview
from regpipe.report.section import Section

_MAX_IMAGE_VOXELS = 6_000_000
_MAX_PAGE_VOXELS = 48_000_000  # about 6 MB
_MIN_IMAGE_VOXELS = 600_000  # a brain at 2 mm
_FIELD_SPACING_MM = 4
_LOG_JACOBIAN_RANGE = np.log(2)  # as in the legend
_SUSPECT_MISMATCH_ML = 10

type Window = tuple[float, float]


def compute_voxel_limit(sections: Sequence[Section]) -> float:
    """The most voxels that each image of a page keeps."""
    image_count = sum(len(_get_images(scan.session)) for section in sections for scan in section.registration.scans)
    return float(np.clip(_MAX_PAGE_VOXELS / max(image_count, 1), _MIN_IMAGE_VOXELS, _MAX_IMAGE_VOXELS))


def build_viewer_data(section: Section, voxel_limit: float) -> dict[str, Any]:
    """The viewer opens on a brain mask that differs much from the others, or else on the tumor of the last session."""
    encoder = _SessionEncoder(section, voxel_limit)
    sessions = parallel_map(encoder.encode_session, range(len(section.labels)))
    index = int(np.argmax([session["brainMismatchMl"] for session in sessions]))
    start = {"session": index, "point": sessions[index]["points"]["brain"]}
    if sessions[index]["brainMismatchMl"] < _SUSPECT_MISMATCH_ML:
        start = {"session": len(sessions) - 1, "point": encoder.to_index(encoder.overview.find_lesion_point())}
    return {"shape": encoder.grid.shape, "reference": section.reference_index, "start": start, "sessions": sessions}


class _SessionEncoder:
    """What the sessions share is computed once, before they are encoded in parallel."""

    def __init__(self, section: Section, voxel_limit: float) -> None:
        self.section, self.voxel_limit = section, voxel_limit
        self.overview = Overview.from_scans(section.registration.scans)
        self.grid = self.overview.grid.with_spacing(1).reorient(RAS_AFFINE)
        self._visible_mask = self.overview.build_visible_mask()
        inside = self._visible_mask.data
        self._surface_points = list_points(self._visible_mask.with_data(inside & dilate_mask(~inside, np.ones(3, int))))
        self._tumor_masks = {tumor.number - 1: tumor.masks for tumor in list_session_tumors(section.registration, ())}
        sessions = [scan.session for scan in section.registration.scans]
        self._windows = dict(zip(CONTRASTS, parallel_map(partial(_compute_windows, sessions), CONTRASTS), strict=True))

    def to_index(self, point: np.ndarray) -> list[int]:
        return [round(index) for index in apply_affine(self.grid.inverse, point)]

    def encode_session(self, index: int) -> dict[str, Any]:
        """`images` and `masks` are sampled through the deformation, and `maps` lie in the mean space."""
        scan, worst = self.section.registration.scans[index], self.overview.find_worst_points(index)
        to_mean, to_scan = self.grid.affine, scan.affine @ self.grid.affine
        volumes = {"brain": scan.session.normalized.brain_mask.crop_to_content(), **self._tumor_masks.get(index, {})}
        masks = {name: encode_mask(mask).describe(to_scan) for name, mask in volumes.items()}
        if noncorrespondence := scan.deformation.noncorrespondence:
            masks["noncorrespondence"] = encode_mask(noncorrespondence.crop_to_content()).describe(to_mean)
        points = {"brain": worst.brain, "tumor": worst.tumor, "alignment": worst.alignment}
        return {
            "label": self.section.dated_labels[index],
            "images": {name: layer.describe(to_scan) for name, layer in self._encode_images(scan).items()},
            "masks": masks,
            "maps": {name: layer.describe(to_mean) for name, layer in self._encode_maps(index).items()},
            **self._encode_field(scan),
            "other": worst.other_index,
            "points": {name: self.to_index(point) for name, point in points.items() if point is not None},
            "brainMismatchMl": round(worst.brain_mismatch_ml, 1),
        }

    def _encode_images(self, scan: RegisteredScan) -> dict[str, Layer]:
        layers, visible, points = {}, None, apply_affine(scan.affine, self._surface_points)
        for name, image in _get_images(scan.session).items():
            shown = limit_voxel_count(_crop_to_points(image, points), self.voxel_limit)
            if not (visible and visible.grid.matches(shown.grid)):
                visible = resample_volume(self._visible_mask, shown.grid, np.linalg.inv(scan.affine))
            layers[name] = encode_image(shown, *self._windows[name][scan.session], visible.data)
        return layers

    def _encode_field(self, scan: RegisteredScan) -> dict[str, Any]:
        """The displacement along each axis of `grid`, and its mm per gray level."""
        field, grid = scan.nonlinear_field, self.overview.grid.with_spacing(_FIELD_SPACING_MM)
        vectors = np.tensordot(self.grid.inverse[:3, :3].astype(np.float32), field.vectors, 1)
        components = [resample_volume(Volume(component, field.grid), grid) for component in vectors]
        limit_mm = max(4.0, *(float(abs(component.data).max()) for component in components))
        layers = [encode_signed(component, limit_mm, is_lossless=True) for component in components]
        return {"field": [layer.describe(self.grid.affine) for layer in layers], "fieldStepMm": limit_mm / 127}

    def _encode_maps(self, index: int) -> dict[str, Layer]:
        """The change since the reference session. Without a growth model, the Jacobian is that of the fields."""
        reference, grid = self.section.reference_index, self.overview.grid
        if index == reference:
            return {}
        layers = {}
        if model := next((growth.model for growth in self.section.growths if growth.later == index), None):
            log_jacobian = model.compute_log_jacobian(grid).data
            if signs := model.compute_infiltration(self.overview.lesion_grid):
                layers["infiltration"] = encode_signed(signs, 1, is_lossless=True)
        else:
            fields = (self.section.registration.scans[i].nonlinear_field for i in (reference, index))
            first, later = (resample_volume(field.compute_jacobian(), grid).data.clip(0.01) for field in fields)
            log_jacobian = np.log(later / first)
        return layers | {
            "jacobian": encode_signed(Volume(log_jacobian * self.overview.brain, grid), _LOG_JACOBIAN_RANGE)
        }


def _get_images(session: Session) -> dict[str, Volume]:
    """The bias-corrected primary image, and the contrasts that are aligned with it."""
    aligned = {name: image for name, image in session.secondary_images.items() if name in session.coregistered}
    return {session.primary_column: session.corrected_image or session.image, **aligned}


def _crop_to_points(image: Volume, points: np.ndarray) -> Volume:
    """The bounding box of (3, n) RAS points, within the image."""
    indices = apply_affine(image.grid.inverse, points)
    starts, stops = (
        np.rint(ends).astype(int).clip(0, np.array(image.grid.shape) - 1) for ends in (indices.min(1), indices.max(1))
    )
    return image.crop(tuple(map(slice, starts, stops + 1)))


def _compute_windows(sessions: Sequence[Session], contrast: str) -> dict[Session, Window]:
    """All sessions have one window of z-scores, so that flipping between them shows only change."""
    if not (levels := {s: _measure_intensities(s, contrast) for s in sessions if contrast in _get_images(s)}):
        return {}
    blacks, brights = np.transpose([(np.array(ends) - mean) / sd for ends, mean, sd in levels.values()])
    black = float(np.median(blacks))
    white = max(*brights.tolist(), -1.2 * black)  # normal tissue, at z = 0, stays darker than mid-gray
    return {session: (mean + black * sd, mean + white * sd) for session, (_, mean, sd) in levels.items()}


def _measure_intensities(session: Session, contrast: str) -> tuple[Window, float, float]:
    """The levels of air and of the brightest brain tissue, and the mean and SD of normal-appearing tissue."""
    normalized = session.normalized
    brain, tumor = (limit_voxel_count(mask, 100_000) for mask in (normalized.brain_mask, normalized.tumor_mask))
    values = resample_volume(_get_images(session)[contrast], brain.grid).data
    normal = values[brain.data & ~tumor.data]
    normal = normal.clip(*np.percentile(normal, [0.1, 99.9]))
    ends = float(np.percentile(values, 1)), float(np.percentile(values[brain.data], 99.9))
    return ends, float(normal.mean()), float(normal.std()) or 1
