"""The quality of one group's registration, for any method."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import permutations
from pathlib import Path
from typing import NamedTuple

import numpy as np

from regpipe.comparison.metrics.similarity import compute_mean_dice, compute_mean_ssim
from regpipe.comparison.metrics.size_ratio import compute_stsr
from regpipe.core.affine import apply_affine
from regpipe.core.grid import Box
from regpipe.core.resampling import resample_volume
from regpipe.core.threads import parallel_map
from regpipe.core.volume import Volume
from regpipe.data.registration import RegisteredScan, Registration
from regpipe.io.tables import write_table

_MIN_SAMPLE_COUNT = 50_000  # on a lattice: the mean of a smooth quantity does not need every voxel


class Metric(NamedTuple):
    """`scan` counts from 1, and is None for the whole group. `value` is None where it is not defined."""

    metric: str
    label: str | None
    scan: int | None
    value: float | None

    def to_row(self) -> list[object]:
        return [*self[:3], "" if self.value is None else f"{self.value:.6g}"]


def compute_group_metrics(registration: Registration) -> list[Metric]:
    """Every metric that the inputs allow. Lengths and volumes are in the subject's space, not the template's."""
    registration = registration.calibrated
    scans, box = registration.scans, registration.brain_box
    brains = [scan.warped_brain.data[box] for scan in scans]
    lesions = parallel_map(lambda scan: scan.warp_to_mean(scan.session.normalized.tumor_mask, box).data, scans)
    normal_mask = reduce(np.logical_and, brains) & ~reduce(np.logical_or, lesions)
    group_values: dict[str, float | None] = {
        **(_compute_field_metrics(registration, normal_mask) if normal_mask.any() else {}),
        **_compute_landmark_errors(scans),
        **({"stsr": compute_stsr(scans[0], scans[-1])} if scans[-1].session.tumor_mask else {}),
        "seconds": None if np.isnan(registration.seconds) else registration.seconds,
    }
    metrics = list(_compute_dice_metrics(scans, box, normal_mask))
    metrics += [Metric(name, None, None, value) for name, value in group_values.items()]
    for number, scan in enumerate(scans, 1):
        session = scan.session
        masks = {"brain_ml": session.brain_mask, "tumor_ml": session.tumor_mask and session.measured_tumor_mask}
        if any(issue.check == "ambiguous_labels" for issue in session.issues):
            del masks["tumor_ml"]
        metrics += [Metric(name, None, number, mask.nonzero_ml) for name, mask in masks.items() if mask]
    return metrics


def write_metrics(path: Path, metrics: Sequence[Metric]) -> None:
    write_table(path, Metric._fields, [metric.to_row() for metric in metrics])


def _compute_dice_metrics(scans: Sequence[RegisteredScan], box: Box, normal_mask: np.ndarray) -> Iterator[Metric]:
    """Tissue labels are compared within `normal_mask` only; the brain and tumor masks everywhere."""
    yield Metric("dice", "brain", None, compute_mean_dice([scan.warped_brain.data for scan in scans]))
    if (
        len(
            tumors := [
                scan.warp_to_mean(scan.session.tumor_mask, box).data for scan in scans if scan.session.tumor_mask
            ]
        )
        > 1
    ):
        yield Metric("dice", "tumor", None, compute_mean_dice(tumors))
    if len(labeled := _select_labeled_scans(scans)) > 1:
        label_maps = [scan.warp_to_mean(labels, box).data[normal_mask] for scan, labels in labeled]
        for label in np.setdiff1d(np.concatenate([np.unique(labels) for labels in label_maps]), 0):
            name = labeled[0][0].session.tissue_names.get(label, str(label))
            yield Metric("dice", name, None, compute_mean_dice([labels == label for labels in label_maps]))


def _select_labeled_scans(scans: Sequence[RegisteredScan]) -> list[tuple[RegisteredScan, Volume]]:
    """The largest set of scans whose labels have one source: labels from T1 and FLAIR differ even if aligned."""
    by_source = defaultdict(list)
    for scan in scans:
        if scan.session.tissue_labels:
            by_source[scan.session.sources.get("labels")].append((scan, scan.session.tissue_labels))
    return max(by_source.values(), key=len, default=[])


def _compute_field_metrics(registration: Registration, normal_mask: np.ndarray) -> dict[str, float]:
    """`normal_mask` lies on the grid of `registration.brain_box`."""
    scans, grid = registration.scans, registration.scans[0].grid.crop(registration.brain_box)
    step = max(int(np.cbrt(np.count_nonzero(normal_mask) / _MIN_SAMPLE_COUNT)), 1)
    lattice = Volume(normal_mask, grid).subsample(np.full(3, step))
    points = apply_affine(lattice.grid.affine, np.nonzero(lattice.data))

    def measure_jacobian(scan: RegisteredScan) -> tuple[float, float]:
        coarse_jacobian = scan.nonlinear_field.compute_jacobian()
        mask = Volume(normal_mask, grid) if coarse_jacobian.data.min() <= 0 else lattice  # the lattice may miss a fold
        jacobian = resample_volume(coarse_jacobian, mask.grid).data[mask.data]
        return np.count_nonzero(jacobian <= 0) / len(jacobian), jacobian.std()

    def compute_lengths_mm(vectors: np.ndarray) -> np.ndarray:
        return np.linalg.norm(scans[0].affine[:3, :3] @ vectors, axis=0)

    folding, jacobian_sd = np.mean(parallel_map(measure_jacobian, scans), axis=0).tolist()
    centrality = compute_lengths_mm(np.mean([scan.nonlinear_field(points) for scan in scans], axis=0) - points)
    inverse_errors = [compute_lengths_mm(scan.from_mean(scan.to_mean(points)) - points).mean() for scan in scans]
    return {
        "ssim": compute_mean_ssim(registration.standardized_images, normal_mask, step),
        "centrality_mm": float(centrality.mean()),
        "centrality_mm2": float(np.mean(centrality**2)),
        "folding_percent": 100 * folding,
        "jacobian_sd": jacobian_sd,
        "inverse_consistency_mm": float(np.mean(inverse_errors)),
    }


def _compute_landmark_errors(scans: Sequence[RegisteredScan]) -> dict[str, float]:
    """Mean distances over all ordered pairs of scans; "before" is with the linear alignment alone."""
    after, before = [], []
    for source, target in permutations(scans, 2):
        source_points, target_points = source.session.landmarks or {}, target.session.landmarks or {}
        if names := [name for name in source_points if name in target_points]:
            start, expected = np.transpose([(source_points[name], target_points[name]) for name in names], (1, 2, 0))
            after.append(target.to_mean(source.from_mean(start)) - expected)
            before.append(apply_affine(target.affine @ np.linalg.inv(source.affine), start) - expected)
    errors = {"landmark_error_mm": after, "landmark_error_before_mm": before}
    return {name: float(np.linalg.norm(np.hstack(error), axis=0).mean()) for name, error in errors.items() if error}
