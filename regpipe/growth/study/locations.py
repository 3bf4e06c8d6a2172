"""Where the tumor lies in the user's maps: volumes per region, and the pattern of recurrence."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from regpipe.core.sampling import sample_volume
from regpipe.core.volume import Volume
from regpipe.data.label_schemes import WHOLE_TUMOR
from regpipe.data.registration import RegisteredScan
from regpipe.data.session import ISODOSE_FRACTION
from regpipe.growth.measure import Growth
from regpipe.growth.study.lesions import MIN_LESION_ML
from regpipe.growth.study.tumor import TRACKED_COMPARTMENTS, SessionTumor, join_flags, list_points, sample_nearest

_RECURRENCE_CLASSES = {"central": 0.95, "in_field": 0.8, "marginal": 0.2, "outside": 0.0}
"""The least fraction of the recurrence inside the field (Lee et al., Int J Radiat Oncol Biol Phys 1999)."""


class RegionRow(NamedTuple):
    """`new_ml` is the part of `volume_ml` that lies outside the compartment of `reference_scan`."""

    scan: int
    session: str | None
    days: float | None
    compartment: str
    map: str
    map_scan: int
    reference_scan: int
    region: int
    volume_ml: float
    new_ml: float | None
    infiltration_ml: float | None
    flags: str


class RecurrenceRow(NamedTuple):
    scan: int
    session: str | None
    days: float | None
    compartment: str
    map: str
    map_scan: int
    reference_scan: int
    volume_ml: float
    inside_fraction: float | None
    new_ml: float
    new_inside_fraction: float | None
    recurrence_class: str | None
    flags: str


def build_region_rows(
    scans: Sequence[RegisteredScan], tumors: Sequence[SessionTumor], growths: Sequence[Growth] = ()
) -> Iterator[RegionRow]:
    """A session uses the latest map up to it, or else the first. New tumor is relative to the first session."""
    tumors, growth_by_pair = [t for t in tumors if t.is_valid], {(g.first + 1, g.later + 1): g for g in growths}
    for kind in ("atlas", "regions"):
        maps = _collect_maps(scans, kind)
        for tumor in tumors if maps else ():
            number = max((number for number in maps if number <= tumor.number), default=min(maps))
            for compartment in filter(tumor.masks.__contains__, TRACKED_COMPARTMENTS):
                reference = next(other for other in tumors if compartment in other.masks)
                points, is_new, voxel_ml = _locate_tumor(tumor, reference, compartment, scans[number - 1])
                regions = sample_nearest(maps[number], points)
                volumes_ml, new_ml = _sum_by_region(regions, voxel_ml), _sum_by_region(regions[is_new], voxel_ml)
                growth = growth_by_pair.get((reference.number, tumor.number)) if compartment == WHOLE_TUMOR else None
                infiltration_ml = _divide_infiltration(growth, scans[number - 1], maps[number]) if growth else None
                for region in sorted({*volumes_ml, *(infiltration_ml or ())}):
                    yield RegionRow(
                        *tumor.key,
                        compartment,
                        kind,
                        number,
                        reference.number,
                        region,
                        volume_ml=volumes_ml.get(region, 0.0),
                        new_ml=None if tumor is reference else new_ml.get(region, 0.0),
                        infiltration_ml=None if infiltration_ml is None else infiltration_ml.get(region, 0.0),
                        flags=join_flags([reference, tumor]),
                    )


def build_recurrence_rows(scans: Sequence[RegisteredScan], tumors: Sequence[SessionTumor]) -> Iterator[RecurrenceRow]:
    """A session uses the latest map before it. New tumor is relative to the latest session up to that map's."""
    tumors = [tumor for tumor in tumors if tumor.is_valid]
    for kind in ("dose", "target"):
        maps = _collect_maps(scans, kind)
        for compartment in TRACKED_COMPARTMENTS:
            series = [tumor for tumor in tumors if compartment in tumor.masks]
            for tumor in series[1:]:
                if not (number := max((number for number in maps if number < tumor.number), default=None)):
                    continue
                reference = next((other for other in reversed(series) if other.number <= number), series[0])
                points, is_new, voxel_ml = _locate_tumor(tumor, reference, compartment, scans[number - 1])
                is_inside = _is_inside_field(maps[number], points)
                new_ml, new_fraction = np.count_nonzero(is_new) * voxel_ml, _compute_fraction(is_inside[is_new])
                yield RecurrenceRow(
                    *tumor.key,
                    compartment,
                    kind,
                    number,
                    reference.number,
                    volume_ml=len(is_inside) * voxel_ml,
                    inside_fraction=_compute_fraction(is_inside),
                    new_ml=new_ml,
                    new_inside_fraction=new_fraction,
                    recurrence_class=classify_recurrence(new_fraction or 0) if new_ml >= MIN_LESION_ML else None,
                    flags=join_flags([reference, tumor]),
                )


def classify_recurrence(inside_fraction: float) -> str:
    return next(name for name, minimum in _RECURRENCE_CLASSES.items() if inside_fraction >= minimum)


def _collect_maps(scans: Sequence[RegisteredScan], kind: str) -> dict[int, Volume]:
    """By scan number."""
    return {number: scan.session.maps[kind] for number, scan in enumerate(scans, 1) if kind in scan.session.maps}


def _locate_tumor(
    tumor: SessionTumor, reference: SessionTumor, compartment: str, map_scan: RegisteredScan
) -> tuple[np.ndarray, np.ndarray, float]:
    """The (3, n) positions in `map_scan` of a compartment's voxels, which of them are new, and the ml of each."""
    mask = tumor.masks[compartment]
    points = tumor.transform_points(own_points := list_points(mask), map_scan)
    reference_points = points if map_scan is reference.scan else tumor.transform_points(own_points, reference.scan)
    return points, ~sample_nearest(reference.masks[compartment], reference_points), mask.grid.voxel_ml


def _divide_infiltration(growth: Growth, map_scan: RegisteredScan, regions: Volume) -> dict[int, float] | None:
    """`growth.infiltration_ml` by region, in proportion to the voxels of its map. None if either is invalid."""
    if growth.infiltration_ml is None or not (change := growth.infiltration):
        return None
    if not (points := list_points(change.with_data(change.data > 0))).size:
        return {}
    return _sum_by_region(sample_nearest(regions, map_scan.to_mean(points)), growth.infiltration_ml / points.shape[1])


def _sum_by_region(regions: np.ndarray, voxel_ml: float) -> dict[int, float]:
    values, counts = np.unique(regions, return_counts=True)
    return dict(zip(values.tolist(), (counts * voxel_ml).tolist(), strict=True))


def _is_inside_field(field: Volume, points: np.ndarray) -> np.ndarray:
    """`field` is a target's mask, or a relative dose, which is interpolated because its grid is coarse."""
    is_nonzero = sample_nearest(field, points) > 0
    if field.data.dtype == bool or not points.size:
        return is_nonzero
    return is_nonzero & (sample_volume(field, points) >= ISODOSE_FRACTION)


def _compute_fraction(is_inside: np.ndarray) -> float | None:
    return float(is_inside.mean()) if is_inside.size else None
