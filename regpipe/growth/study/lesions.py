"""Tracking each connected lesion through the sessions, by its overlap in the registered tissue."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from typing import Literal, NamedTuple

import numpy as np
from scipy import ndimage

from regpipe.core.affine import apply_affine
from regpipe.core.volume import Volume
from regpipe.data.label_schemes import WHOLE_TUMOR
from regpipe.growth.study.tumor import SessionTumor, join_flags, list_points, sample_nearest

MIN_LESION_ML = 0.1
"""Smaller components, under 6 mm across, are mostly segmentation noise, and may not overlap after registration."""

_MIN_OVERLAP_FRACTION = 0.1  # of either lesion, so that touching a neighbor's outline is no merge
_MAX_SAMPLE_COUNT = 2000  # per lesion, which gives an overlap to about 1%
_MEASURABLE_DIAMETER_MM = 10

type Event = Literal["baseline", "persistent", "new", "merged", "split", "gone"]


class LesionRow(NamedTuple):
    """`parents` are the lesions of the previous session that this one overlaps. x, y and z are its centroid in LPS."""

    scan: int
    session: str | None
    days: float | None
    compartment: str
    lesion: int
    event: Event
    parents: str
    volume_ml: float
    change_ml: float | None
    measurable: bool = False
    distance_mm: float | None = None
    x_mm: float | None = None
    y_mm: float | None = None
    z_mm: float | None = None
    flags: str = ""


@dataclass(frozen=True, eq=False)
class _Lesion:
    """A connected component: its value in `labels`, and its voxel centers, (3, n) in RAS mm."""

    tumor: SessionTumor
    labels: Volume
    value: int
    points: np.ndarray

    @property
    def volume_ml(self) -> float:
        return self.points.shape[1] * self.labels.grid.voxel_ml

    @cached_property
    def samples(self) -> np.ndarray:
        if (point_count := self.points.shape[1]) <= _MAX_SAMPLE_COUNT:
            return self.points
        return self.points[:, np.random.default_rng(0).choice(point_count, _MAX_SAMPLE_COUNT, replace=False)]

    @property
    def is_measurable(self) -> bool:
        """RANO's two perpendicular diameters, taken along the lesion's two longest principal axes."""
        centered = self.points - self.points.mean(axis=1, keepdims=True)
        diameters = np.ptp(np.linalg.eigh(centered @ centered.T)[1].T[1:] @ centered, axis=1)
        return bool(diameters.min() + self.labels.grid.spacing.min() / 2 >= _MEASURABLE_DIAMETER_MM)

    def compute_overlaps(self, others: Sequence["_Lesion"]) -> np.ndarray:
        """The fraction of this lesion's tissue that lies in each of another session's lesions."""
        if not others:
            return np.zeros(0)
        values = sample_nearest(others[0].labels, self.tumor.transform_points(self.samples, others[0].tumor.scan))
        return np.array([np.mean(values == other.value) for other in others])


def track_lesions(tumors: Sequence[SessionTumor], compartment: str) -> Iterator[LesionRow]:
    """One row for each lesion in each session, and one for each that is gone. Invalid sessions are skipped.

    Lesions are numbered as they appear, by decreasing volume. Through a merge or a split, the pair with the largest
    overlap keeps the number.
    """
    tumors = [tumor for tumor in tumors if tumor.is_valid]
    first_tumor = next((tumor for tumor in tumors if tumor.masks[WHOLE_TUMOR].nonzero_ml >= MIN_LESION_ML), None)
    distances = first_tumor and _DistanceQuery(first_tumor)
    new_numbers, previous_tumor = count(1), None
    previous: dict[int, _Lesion] = {}
    for tumor in (tumor for tumor in tumors if compartment in tumor.masks):
        lesions, numbers = _find_lesions(tumor, compartment), list(previous)
        overlaps_ml = _compute_overlaps_ml(list(previous.values()), lesions)
        inherited, flags = _match_greedily(overlaps_ml), join_flags(filter(None, (previous_tumor, tumor)))
        parents = [[numbers[row] for row in np.flatnonzero(column)] for column in overlaps_ml.T]
        child_counts = Counter(number for parent_numbers in parents for number in parent_numbers)
        current, rows = {}, []
        for index, lesion in enumerate(lesions):
            number = numbers[inherited[index]] if index in inherited else next(new_numbers)
            current[number] = lesion
            shares_parent = any(child_counts[parent] > 1 for parent in parents[index])
            change_ml = lesion.volume_ml - sum(previous[parent].volume_ml for parent in parents[index])
            x, y, z = (lesion.points.mean(axis=1) * (-1, -1, 1)).tolist()
            rows.append(
                LesionRow(
                    *tumor.key,
                    compartment,
                    number,
                    _classify_event(parents[index], child_counts) if previous_tumor else "baseline",
                    parents=";".join(map(str, sorted(parents[index]))),
                    volume_ml=lesion.volume_ml,
                    change_ml=change_ml if previous_tumor and not shares_parent else None,
                    measurable=lesion.is_measurable,
                    distance_mm=distances.measure_distance(lesion) if distances else None,
                    x_mm=x,
                    y_mm=y,
                    z_mm=z,
                    flags=flags,
                )
            )
        for number in previous.keys() - child_counts.keys():
            change_ml = -previous[number].volume_ml
            rows.append(LesionRow(*tumor.key, compartment, number, "gone", str(number), 0.0, change_ml, flags=flags))
        yield from sorted(rows, key=lambda row: row.lesion)
        previous, previous_tumor = current, tumor


def _find_lesions(tumor: SessionTumor, compartment: str) -> list[_Lesion]:
    """The 26-connected components of at least `MIN_LESION_ML`, the largest first."""
    mask = tumor.masks[compartment]
    labels = mask.with_data(ndimage.label(mask.data, np.ones((3, 3, 3)))[0])
    lesions = [
        _Lesion(tumor, labels, value, apply_affine(mask.grid.affine, indices))
        for value, indices in ndimage.value_indices(labels.data, ignore_value=0).items()
        if len(indices[0]) * mask.grid.voxel_ml >= MIN_LESION_ML
    ]
    return sorted(lesions, key=lambda lesion: -lesion.volume_ml)


def _compute_overlaps_ml(before: Sequence[_Lesion], after: Sequence[_Lesion]) -> np.ndarray:
    """(len(before), len(after)), averaged over both directions; 0 where both lesions overlap too little."""
    forward = np.reshape([lesion.compute_overlaps(after) for lesion in before], (len(before), len(after)))
    backward = np.reshape([lesion.compute_overlaps(before) for lesion in after], (len(after), len(before))).T
    before_ml, after_ml = (np.array([lesion.volume_ml for lesion in lesions]) for lesions in (before, after))
    is_linked = np.maximum(forward, backward) >= _MIN_OVERLAP_FRACTION
    return is_linked * (forward * before_ml[:, None] + backward * after_ml) / 2


def _match_greedily(overlaps: np.ndarray) -> dict[int, int]:
    """A row for as many columns as possible, by decreasing overlap, using each row once."""
    rows: dict[int, int] = {}
    for row, column in sorted(np.argwhere(overlaps).tolist(), key=lambda pair: -overlaps[*pair]):
        if column not in rows and row not in rows.values():
            rows[column] = row
    return rows


def _classify_event(parents: Sequence[int], child_counts: Counter[int]) -> Event:
    if len(parents) != 1:
        return "merged" if parents else "new"
    return "split" if child_counts[parents[0]] > 1 else "persistent"


@dataclass(frozen=True, eq=False)
class _DistanceQuery:
    """Distances from the whole tumor of one session, in that session's space."""

    tumor: SessionTumor

    def measure_distance(self, lesion: _Lesion) -> float:
        """Between the nearest voxel centers; 0 if the lesion overlaps the tumor."""
        mask, scan = self.tumor.masks[WHOLE_TUMOR], self.tumor.scan
        if sample_nearest(mask, lesion.tumor.transform_points(lesion.samples, scan)).any():
            return 0.0
        from scipy.spatial import KDTree  # most series have no such lesion, and save its import

        return float(KDTree(self._surface_points).query(lesion.tumor.transform_points(lesion.points, scan).T)[0].min())

    @cached_property
    def _surface_points(self) -> np.ndarray:
        mask = self.tumor.masks[WHOLE_TUMOR]
        return list_points(mask.with_data(mask.data & ~ndimage.binary_erosion(mask.data))).T
