"""The images, masks and metadata of one time point."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np

from regpipe.core.affine import apply_affine, build_affine
from regpipe.core.intensity import compute_z_scores
from regpipe.core.morphology import fill_cores
from regpipe.core.resampling import resample_volume
from regpipe.core.volume import Volume, find_bounding_box
from regpipe.data.cohort import Date
from regpipe.data.contrasts import PRIMARY_CONTRAST
from regpipe.data.label_schemes import CAVITY, TUMOR_COMPARTMENTS, LabelScheme
from regpipe.data.quality import QualityIssue, Severity

ISODOSE_FRACTION = 0.95
"""The fraction of the prescribed dose that bounds the radiation field."""
MAP_DTYPES = {"atlas": np.int32, "regions": np.int32, "dose": np.float32, "target": bool}
"""The fields of `Session` that hold a map of the user's."""

_MARGIN_MM = 12
_UNIT_FACTORS = (1.0, 1.0, 1.0)


@dataclass(frozen=True, eq=False)
class NormalizedScan:
    """A session's primary image and masks as they are registered, cropped to the brain.

    `image` is z-scored over normal-appearing tissue. It is not skull-stripped, because interpolating a skull-stripped
    image would darken the brain's edge. `tumor_mask` is what the similarity measure excludes: the tumor and any
    cavity, with holes filled. It is empty if the session has no mask.
    """

    image: Volume
    brain_mask: Volume
    tumor_mask: Volume

    @property
    def normal_mask(self) -> np.ndarray:
        return self.brain_mask.data & ~self.tumor_mask.data


@dataclass(frozen=True, eq=False)
class Session:
    """One time point in its own space. The masks and `corrected_image` lie on the grid of `image`.

    Attributes:
        name: How error messages refer to the session: the path of its primary image, if it has one.
        image: The primary contrast, with its original intensities.
        brain_mask: Includes the tumor. None until one is supplied or estimated.
        tumor_mask: None if there is no mask, which differs from an empty mask. It excludes `cavity_mask`.
        tumor_labels: The segmentation that the two were derived from, unless it is binary and has no scheme.
        label_scheme: The compartments of `tumor_labels`, if known.
        cavity_mask: The resection cavity, if the scheme has a label for it.
        atlas: Region labels that were given in ICBM space. Like the next three, it lies on its own grid.
        regions: Region labels that were given in this session's space.
        dose: A radiotherapy dose, as a fraction of the prescription.
        target: The mask of a radiotherapy target volume.
        tissue_labels: Labels for Dice, 0 for none, on any grid.
        tissue_names: The name of each tissue label, if known.
        landmarks: RAS mm by name.
        corrected_image: `image` after bias correction.
        template_affine: The 4x4 map from ICBM RAS points to the session's; only a centering unless `has_template_fit`.
        primary_column: The samplesheet column of `image`, which is its key in `images` and `paths`.
        secondary_images: By contrast (t1, t1ce, t2), each on its own grid.
        coregistered: The secondary contrasts whose grids are already aligned with `image`.
        sources: The origin of "brain", "tumor" and "labels": "supplied", "built-in", or a tool and its version.
        paths: The files that were read, by samplesheet column. No output may replace them.
        label: The session's identifier in the samplesheet.
        issues: What the checks have found so far.
        detected_contrast: "t1" or "t2", if that is what an `image` that was given as the FLAIR shows.
        measurements: The values that those checks measured, by their column in quality.csv.
        spacing_factors: The true voxel size over the header's, along each array axis of `image`. The grids stay as in
            the headers, so that transforms apply to the input files; measure lengths and volumes on `calibrated`.
    """

    name: str
    image: Volume
    brain_mask: Volume | None = None
    tumor_mask: Volume | None = None
    tissue_labels: Volume | None = None
    tissue_names: dict[int, str] = field(default_factory=dict)
    landmarks: dict[str, np.ndarray] | None = None
    corrected_image: Volume | None = None
    template_affine: np.ndarray | None = None
    primary_column: str = PRIMARY_CONTRAST
    secondary_images: dict[str, Volume] = field(default_factory=dict)
    coregistered: frozenset[str] = frozenset()
    sources: dict[str, str] = field(default_factory=dict)
    paths: dict[str, Path] = field(default_factory=dict)
    label: str | None = None
    date: Date | None = None
    issues: tuple[QualityIssue, ...] = ()
    tumor_labels: Volume | None = None
    label_scheme: LabelScheme | None = None
    cavity_mask: Volume | None = None
    atlas: Volume | None = None
    regions: Volume | None = None
    dose: Volume | None = None
    target: Volume | None = None
    detected_contrast: str | None = None
    measurements: dict[str, float] = field(default_factory=dict)
    spacing_factors: tuple[float, ...] = _UNIT_FACTORS

    @property
    def images(self) -> dict[str, Volume]:
        """Every contrast, the primary one first."""
        return {self.primary_column: self.image, **self.secondary_images}

    @property
    def masks(self) -> dict[str, Volume]:
        """Those of the "brain" and "tumor" masks that the session has."""
        return {kind: mask for kind, mask in (("brain", self.brain_mask), ("tumor", self.tumor_mask)) if mask}

    @property
    def maps(self) -> dict[str, Volume]:
        """Those of `MAP_DTYPES` that the session has."""
        return {kind: volume for kind in MAP_DTYPES if (volume := getattr(self, kind))}

    @cached_property
    def lesion_mask(self) -> Volume | None:
        """The tumor and any cavity, which no registration should match."""
        if not (self.tumor_mask and self.cavity_mask):
            return self.tumor_mask
        return self.tumor_mask.with_data(self.tumor_mask.data | self.cavity_mask.data)

    @property
    def normal_mask(self) -> Volume:
        """The brain without the lesion, on the grid of `image`."""
        assert self.brain_mask, "preprocessing gives every session a brain mask"
        lesion = self.lesion_mask
        return self.brain_mask.with_data(self.brain_mask.data & ~lesion.data) if lesion else self.brain_mask

    @cached_property
    def measured_tumor_mask(self) -> Volume:
        """The whole tumor on the grid of `normalized`: holes are filled, and the cavity is then removed."""
        lesion = self.normalized.tumor_mask
        if not (self.tumor_mask and self.cavity_mask and self.cavity_mask.data.any()):
            return lesion
        tumor, cavity = (resample_volume(mask, lesion.grid) for mask in (self.tumor_mask, self.cavity_mask))
        return lesion.with_data(fill_cores(tumor) & ~cavity.data)  # a hole that the cavity bounds is no tumor core

    @cached_property
    def normalized(self) -> NormalizedScan:
        assert self.brain_mask, "preprocessing gives every session a brain mask"
        box = find_bounding_box(self.brain_mask.data, margin=int(_MARGIN_MM / self.image.grid.spacing.min()))
        image, brain = (self.corrected_image or self.image).data[box], self.brain_mask.crop(box)
        tumor = fill_cores(lesion.crop(box)) if (lesion := self.lesion_mask) else np.zeros(image.shape, bool)
        z_scores = compute_z_scores(image, brain.data & ~tumor)
        return NormalizedScan(brain.with_data(z_scores), brain, brain.with_data(tumor))

    def with_tumor_labels(self, labels: Volume, scheme: LabelScheme | None) -> Self:
        """A copy whose masks follow `labels`, on the grid of `image`. Without a `scheme`, every label is tumor."""

        def select_labels(values: list[int]) -> Volume:
            return labels.with_data(np.isin(labels.data, values, kind="sort"))  # the fastest kind for few values

        tumor = select_labels(scheme.get_values(*TUMOR_COMPARTMENTS)) if scheme else labels.with_data(labels.data != 0)
        cavity = select_labels(values) if scheme and (values := scheme.get_values(CAVITY)) else None
        session = replace(self, tumor_mask=tumor, tumor_labels=labels, label_scheme=scheme, cavity_mask=cavity)
        brain, lesion = self.brain_mask, session.lesion_mask or tumor
        return replace(session, brain_mask=brain and brain.with_data(brain.data | lesion.data))

    @property
    def primary_contrast(self) -> str:
        """The weighting of `image`: "flair", "t1" or "t2"."""
        return self.detected_contrast or self.primary_column.removesuffix("ce")

    @property
    def has_template_fit(self) -> bool:
        return self.template_affine is not None and all(issue.check != "template" for issue in self.issues)

    @property
    def calibration_affine(self) -> np.ndarray:
        """The 4x4 map from the header's RAS points to true mm. It keeps the center of the grid of `image`."""
        if self.spacing_factors == _UNIT_FACTORS:
            return np.eye(4)
        grid, factors = self.image.grid, np.array(self.spacing_factors)
        return grid.affine @ build_affine(factors, (1 - factors) * (np.array(grid.shape) - 1) / 2) @ grid.inverse

    @cached_property
    def _rescaled(self) -> Self:
        affine = self.calibration_affine

        def transform_volume(volume: Volume) -> Volume:
            return Volume(volume.data, volume.grid.transform(affine))

        values = {name: getattr(self, name) for name in self.__dataclass_fields__}
        changes: dict[str, Any] = {name: transform_volume(v) for name, v in values.items() if isinstance(v, Volume)}
        return replace(
            self,
            secondary_images={name: transform_volume(image) for name, image in self.secondary_images.items()},
            landmarks=self.landmarks and {name: apply_affine(affine, point) for name, point in self.landmarks.items()},
            template_affine=None if self.template_affine is None else affine @ self.template_affine,
            spacing_factors=_UNIT_FACTORS,
            **changes,
        )

    @property
    def calibrated(self) -> Self:
        """The session with `spacing_factors` applied to all its grids and points."""
        return self if self.spacing_factors == _UNIT_FACTORS else self._rescaled

    def add_measurements(self, **values: float) -> Self:
        """A copy that also has the finite `values`."""
        finite = {name: round(float(value), 4) for name, value in values.items() if np.isfinite(value)}
        return self._annotate(measurements=self.measurements | finite)

    def add_issue(self, check: str, message: str, severity: Severity = "warning") -> Self:
        """A copy with one more quality issue."""
        return self._annotate(issues=(*self.issues, QualityIssue(check, message, severity, self.label)))

    def _annotate(self, **changes: Any) -> Self:
        """`replace`, for fields that `normalized` does not depend on, so that it is not computed again."""
        session = replace(self, **changes)
        if "normalized" in vars(self):
            vars(session)["normalized"] = self.normalized
        return session
