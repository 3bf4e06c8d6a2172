"""The CSF fraction of each voxel, and the change in CSF volume."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from regpipe.core.filters import build_box_matrices, smooth_volume
from regpipe.core.kernels import cpu
from regpipe.core.volume import Volume
from regpipe.data.cohort import BUILT_IN_SOURCE
from regpipe.growth.resampled_scan import STRIDE_2, ResampledScan

_LABEL_NAME = "CSF"
_PERCENTILES = np.array([0.3, 0.6, 1, 2, 3, 5, 7, 10, 15, 25, 50, 75, 95])  # from pure CSF to tissue
_MIN_CONTRAST = 1.5  # between CSF and tissue, in z-scores
_CONTRAST_RAMP = (0.3, 0.8)  # as fractions of that contrast: gray and white matter differ by less
_MAX_DEVIATION = 0.175  # standard deviation between the sessions, as a fraction of that contrast
_MIN_SAMPLE_COUNT = 500
_WIDTH_SIGMA_MM = 2.5
_WIDTH_RAMP = (0.3, 0.45)  # of the smoothed CSF fraction: a ventricle's wall has 0.5, and a 2 mm sulcus 0.3


@dataclass(frozen=True, eq=False)
class CsfFractions:
    """`fractions` are by session index, and 1 in a labeled cavity.

    `source` is "labels", "dark fluid", or None if CSF has no contrast, in which case the fractions are 0 elsewhere.
    """

    fractions: dict[int, np.ndarray]
    source: str | None


def estimate_csf(scans: Mapping[int, ResampledScan]) -> CsfFractions:
    """CSF is what is dark or, if all sessions have a CSF label, what adjoins that label and has its intensity.

    The fractions always come from the intensities, because each session's labels imply a different threshold.
    """
    labeled = _get_labeled_csf(scans.values())
    fractions = _match_intensities(list(scans.values()), labeled)
    if fractions is None:
        return CsfFractions({index: (s.lesion & ~s.tumor).astype(np.float32) for index, s in scans.items()}, None)
    if labeled is not None:
        fractions *= cpu.apply_separable(labeled, build_box_matrices(labeled.shape, 3)) > 0

    # CSF in all sessions counts even inside some tumor masks. Otherwise it counts only in wide spaces, since thick
    # slices and a bright cortex fill sulci, and not inside that session's tumor mask, where it is necrosis.
    tumors = np.stack([scan.tumor for scan in scans.values()])
    common = fractions.min(axis=0) * ~tumors.all(axis=0)
    fractions = np.where(tumors, common, fractions)
    smoothed = smooth_volume(Volume(fractions.max(axis=0), next(iter(scans.values())).grid), _WIDTH_SIGMA_MM).data
    fractions = common + _apply_ramp(smoothed, *_WIDTH_RAMP) * (fractions - common)
    fractions[np.stack([scan.lesion for scan in scans.values()]) & ~tumors] = 1
    return CsfFractions(dict(zip(scans, fractions, strict=True)), "dark fluid" if labeled is None else "labels")


def compute_csf_volumes_ml(scans: Mapping[int, ResampledScan], csf: CsfFractions) -> dict[int, float]:
    """Each session's CSF in the ventricles and deep sulci, over one region. Empty if CSF has no contrast."""
    if not csf.source:
        return {}
    region = np.all([scan.deep_brain & (scan.tumor | ~scan.lesion) for scan in scans.values()], axis=0)
    return {index: float(csf.fractions[index][region] @ scan.voxel_ml[region]) for index, scan in scans.items()}


def _match_intensities(scans: Sequence[ResampledScan], labeled: np.ndarray | None) -> np.ndarray | None:
    """(sessions, *shape) CSF fractions from the intensities alone; None if CSF has no contrast."""
    normal = np.all([scan.deep_brain[STRIDE_2] & ~scan.lesion[STRIDE_2] for scan in scans], axis=0)
    if normal.sum() < _MIN_SAMPLE_COUNT:
        return None
    samples = np.stack([scan.image[STRIDE_2][normal] for scan in scans])
    is_bright = labeled is not None and samples[:, labeled[STRIDE_2][normal]].sum() > 0
    percentiles = 100 - _PERCENTILES[::-1] if is_bright else _PERCENTILES
    csf, tissue = np.percentile(samples, [percentiles[-1 if is_bright else 0], 50], axis=1, keepdims=True)
    if abs(csf - tissue).min() < _MIN_CONTRAST:
        return None

    # Histogram matching: where the sessions agree, equal percentiles have equal fractions, whatever the contrast.
    agrees = np.std((samples - tissue) / (csf - tissue), axis=0) < _MAX_DEVIATION
    if agrees.sum() < _MIN_SAMPLE_COUNT:
        return None
    levels = np.percentile(samples[:, agrees], percentiles, axis=1).T
    fractions = ((levels - tissue) / (csf - tissue)).mean(axis=0)
    return np.stack([_map_intensities(*pair, fractions) for pair in zip(scans, levels, strict=True)])


def _map_intensities(scan: ResampledScan, levels: np.ndarray, fractions: np.ndarray) -> np.ndarray:
    csf = np.zeros(scan.grid.shape, np.float32)
    csf[scan.brain] = _apply_ramp(np.interp(scan.image[scan.brain], levels, fractions), *_CONTRAST_RAMP)
    return csf


def _apply_ramp(values: np.ndarray, low: float, high: float) -> np.ndarray:
    return ((values - low) / (high - low)).clip(0, 1)


def _get_labeled_csf(scans: Iterable[ResampledScan]) -> np.ndarray | None:
    """The union of the sessions' CSF labels; None unless all have one."""
    masks = []
    for scan in (resampled.scan for resampled in scans):
        session = scan.session
        labels = [label for label, name in session.tissue_names.items() if name == _LABEL_NAME]
        # Built-in labels add nothing to the intensities, and would make `run` differ from `register`.
        if not session.tissue_labels or not labels or session.sources.get("labels", "").startswith(BUILT_IN_SOURCE):
            return None
        masks.append(np.isin(scan.warp_to_mean(session.tissue_labels).data, labels))
    return np.any(masks, axis=0)
