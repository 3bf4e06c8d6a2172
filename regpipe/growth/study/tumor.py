"""Each session's tumor by compartment, and the table of their volumes."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from regpipe.core.affine import apply_affine
from regpipe.core.volume import Volume
from regpipe.data.label_schemes import CAVITY, TUMOR_COMPARTMENTS, WHOLE_TUMOR
from regpipe.data.quality import QualityIssue
from regpipe.data.registration import RegisteredScan, Registration
from regpipe.data.session import Session
from regpipe.growth.flags import INVALIDATED_FIGURES

TRACKED_COMPARTMENTS = (WHOLE_TUMOR, "enhancing")
"""Those whose lesions are tracked, and that are compared with the user's maps."""


@dataclass(frozen=True, eq=False)
class SessionTumor:
    """The tumor of a session that has a mask.

    Attributes:
        number: Of the scan, from 1.
        days: Since the first session with a mask, if both have a date.
        flags: The checks that would flag this session's rows of growth.csv.
    """

    scan: RegisteredScan
    number: int
    days: float | None
    flags: tuple[str, ...]

    @property
    def is_valid(self) -> bool:
        """Whether no flag invalidates comparisons of the tumor's volume."""
        return not any("change_ml" in INVALIDATED_FIGURES[flag] for flag in self.flags)

    @property
    def key(self) -> tuple[int, str | None, float | None]:
        """The cells of the columns scan, session and days."""
        return self.number, self.scan.session.label, self.days

    @cached_property
    def masks(self) -> dict[str, Volume]:
        """The whole tumor and each compartment of the label scheme, cropped, in the session's space."""
        session = self.scan.session
        masks = {WHOLE_TUMOR: session.measured_tumor_mask.crop_to_content()}
        if (scheme := session.label_scheme) and session.tumor_labels:
            labels = session.tumor_labels.crop_to_content()
            values = {name: scheme.get_values(name) for name in (*TUMOR_COMPARTMENTS, CAVITY)}
            masks |= {name: labels.with_data(np.isin(labels.data, values[name])) for name in values if values[name]}
        return masks

    def transform_points(self, points: np.ndarray, target: RegisteredScan) -> np.ndarray:
        """The position in `target` of the tissue at this session's (3, n) RAS points."""
        return points if target is self.scan or not points.size else target.to_mean(self.scan.from_mean(points))


class VolumeRow(NamedTuple):
    scan: int
    session: str | None
    days: float | None
    label_scheme: str | None
    compartment: str
    volume_ml: float | None
    flags: str


def list_session_tumors(registration: Registration, issues: Sequence[QualityIssue]) -> list[SessionTumor]:
    """`issues` are those of the registration and of its growth."""
    tumors: list[SessionTumor] = []
    for index, scan in enumerate(registration.scans):
        if scan.session.tumor_mask:
            names = (None, registration.get_session_name(index))
            checks = (issue.check for issue in issues if issue.session in names and issue.check in INVALIDATED_FIGURES)
            days = count_days(tumors[0].scan.session if tumors else scan.session, scan.session)
            tumors.append(SessionTumor(scan, index + 1, days, tuple(dict.fromkeys(checks))))
    return tumors


def build_volume_rows(tumors: Sequence[SessionTumor]) -> Iterator[VolumeRow]:
    for tumor in tumors:
        scheme = tumor.scan.session.label_scheme
        for compartment, mask in tumor.masks.items():
            volume_ml = mask.nonzero_ml if tumor.is_valid else None
            yield VolumeRow(*tumor.key, scheme.name if scheme else None, compartment, volume_ml, join_flags([tumor]))


def count_days(start: Session, end: Session) -> float | None:
    return end.date - start.date if start.date and end.date else None


def join_flags(tumors: Iterable[SessionTumor]) -> str:
    """The `flags` cell of a row that depends on these sessions."""
    return ";".join(dict.fromkeys(flag for tumor in tumors for flag in tumor.flags))


def list_points(mask: Volume) -> np.ndarray:
    """The centers of the non-zero voxels, (3, n) in RAS mm."""
    return apply_affine(mask.grid.affine, np.nonzero(mask.data))


def sample_nearest(volume: Volume, points: np.ndarray) -> np.ndarray:
    """The values of the voxels that contain (3, n) RAS points; 0 outside the grid."""
    indices = np.rint(apply_affine(volume.grid.inverse, points)).astype(int)
    is_inside = ((indices.T >= 0) & (volume.grid.shape > indices.T)).all(axis=1)
    values = np.zeros(len(is_inside), volume.data.dtype)
    values[is_inside] = volume.data[*indices[:, is_inside]]
    return values
