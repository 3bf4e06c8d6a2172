"""A registered group."""

from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from typing import Self

import numpy as np

from regpipe.core.affine import apply_affine
from regpipe.core.displacement import Deformation, DisplacementField
from regpipe.core.grid import Box, Grid
from regpipe.core.resampling import resample_volume, warp_volume
from regpipe.core.threads import get_thread_count, parallel_map
from regpipe.core.volume import Volume, find_bounding_box
from regpipe.data.quality import QualityIssue
from regpipe.data.session import Session

_MAX_INVERSE_SPACING_MM = 3.0
_TRANSFORM_PROPERTIES = ("nonlinear_field", "to_mean", "from_mean", "unmatched")
_MARGIN_VOXELS = 3  # half the SSIM window


@dataclass(frozen=True, eq=False)
class RegisteredScan:
    """One session's transform: `deformation`, then `affine`, map RAS points of the mean space to the session's.

    The volumes lie on `grid`, in the mean space, and are computed on access.
    """

    grid: Grid
    session: Session
    affine: np.ndarray
    deformation: Deformation

    @cached_property
    def nonlinear_field(self) -> DisplacementField:
        """The deformation without `affine`, on control points that cover the mean space."""
        forward = self.deformation.forward
        field_grid = forward.grid.reorient(self.grid.affine)
        field_grid = field_grid.enclose_points(self.grid.get_corners(), self.grid.spacing.max() / 2)
        return DisplacementField.from_function(forward, field_grid)

    @cached_property
    def to_mean(self) -> DisplacementField:
        """Resamples the scan into the mean space, so it maps points from the mean space to the scan's."""
        return DisplacementField.from_function(
            lambda points: apply_affine(self.affine, points + self.nonlinear_field.vectors),
            self.nonlinear_field.grid,
            "affine",
        )

    @cached_property
    def from_mean(self) -> DisplacementField:
        """The inverse of `to_mean`, on control points that cover the scan."""
        grid, inverse = self.session.image.grid, self.deformation.inverse
        spacing = min(_MAX_INVERSE_SPACING_MM, inverse.grid.spacing.min())
        field_grid = (
            grid.remove_shear().with_spacing(spacing).enclose_points(grid.get_corners(), grid.spacing.max() / 2)
        )
        return DisplacementField.from_function(
            lambda points: inverse(apply_affine(np.linalg.inv(self.affine), points)), field_grid, "affine"
        )

    @property
    def warped(self) -> Volume:
        """The primary image with its original intensities, interpolated once."""
        return self.warp_to_mean(self.session.image)

    @cached_property
    def warped_brain(self) -> Volume:
        return self.warp_to_mean(self.session.normalized.brain_mask)

    @property
    def warped_tumor(self) -> Volume:
        """Empty if no tumor mask was supplied."""
        return self.warp_to_mean(self.session.tumor_mask or self.session.normalized.tumor_mask)

    @cached_property
    def unmatched(self) -> Volume | None:
        """The non-correspondence mask: tissue that the solver excluded. It is not a tumor segmentation.

        None if a tumor mask was supplied, or if the method does not detect non-correspondence.
        """
        mask = self.deformation.noncorrespondence
        return mask and warp_volume(mask, self.nonlinear_field, self.grid)

    @property
    def jacobian(self) -> Volume:
        """The Jacobian determinant without `affine`: local volume in this scan over that in the mean space."""
        return resample_volume(self.nonlinear_field.compute_jacobian(), self.grid)

    def with_session(self, session: Session) -> "RegisteredScan":
        """The same transform for a session with the same image. It keeps its fields, which may have been loaded."""
        scan = replace(self, session=session)
        vars(scan).update({name: value for name, value in vars(self).items() if name in _TRANSFORM_PROPERTIES})
        return scan

    def warp_to_mean(self, volume: Volume, box: Box | None = None) -> Volume:
        """Resample a volume from the scan's space to `grid`, or to a `box` of it."""
        return warp_volume(volume, self.to_mean, self.grid.crop(box) if box else self.grid)


@dataclass(frozen=True, eq=False)
class Registration:
    """`provenance` names the device and any weights, `seconds` is the method's run time, `scans` are in input order.

    `across_surgery` is whether a surgery lies between the scans, in which case no growth is measured.
    """

    method: str
    provenance: dict[str, object]
    seconds: float
    scans: list[RegisteredScan]
    issues: tuple[QualityIssue, ...] = ()
    threads: int = field(default_factory=get_thread_count)
    across_surgery: bool = False

    @property
    def is_in_icbm(self) -> bool:
        return any(scan.session.has_template_fit for scan in self.scans)

    def get_session_name(self, index: int) -> str:
        """The `session` of the issues that concern `scans[index]`."""
        return self.scans[index].session.label or f"scan {index + 1}"

    @property
    def variant(self) -> str:
        """The settings that distinguish runs of one method, such as "quick" or "refined". Empty if there are none."""
        words = [str(self.provenance["preset"])] if "preset" in self.provenance else []
        if "refined" in self.provenance:
            words.append("refined" if self.provenance["refined"] else "unrefined")
        if self.provenance.get("preserve_tumor_volume"):
            words.append("volume-preserving")
        return " ".join(words)

    @cached_property
    def brain_box(self) -> Box:
        """The bounding box of all warped brain masks, with a margin."""
        return find_bounding_box(reduce(np.logical_or, (scan.warped_brain.data for scan in self.scans)), _MARGIN_VOXELS)

    @cached_property
    def standardized_images(self) -> list[np.ndarray]:
        """Each session's normalized image, warped into `brain_box` and skull-stripped."""
        box = self.brain_box

        def warp_normalized(scan: RegisteredScan) -> np.ndarray:
            image = scan.warp_to_mean(scan.session.normalized.image, box).data
            return np.multiply(image, scan.warped_brain.data[box], out=image)

        return parallel_map(warp_normalized, self.scans)

    @cached_property
    def mean(self) -> Volume:
        """The mean of the standardized scans."""
        mean = Volume(np.zeros(self.scans[0].grid.shape, np.float32), self.scans[0].grid)
        cropped = mean.data[self.brain_box]
        for image in self.standardized_images:
            cropped += image
        cropped /= len(self.scans)
        return mean

    @property
    def calibrated(self) -> Self:
        """The same registration with `Session.calibrated` sessions, whose lengths and volumes are true."""
        if all(scan.session.calibrated is scan.session for scan in self.scans):
            return self
        scans = [
            replace(scan, session=scan.session.calibrated, affine=scan.session.calibration_affine @ scan.affine)
            for scan in self.scans
        ]
        return replace(self, scans=scans)
