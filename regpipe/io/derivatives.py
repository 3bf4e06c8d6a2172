"""Preprocessed sessions and their alignment, stored as BIDS derivatives in a subject's directory, sub-<label>."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from regpipe.core.grid import Grid
from regpipe.core.resampling import resample_volume
from regpipe.core.threads import parallel_map
from regpipe.core.volume import Volume
from regpipe.data.alignment import LinearAlignment
from regpipe.data.contrasts import CONTRASTS, SECONDARY_CONTRASTS
from regpipe.data.identifiers import to_bids_label
from regpipe.data.label_schemes import parse_label_scheme
from regpipe.data.session import MAP_DTYPES, Session
from regpipe.io.images.nifti import write_image, write_quantized
from regpipe.io.images.reader import read_image, read_volume
from regpipe.io.outputs import read_metadata, write_metadata
from regpipe.io.tables import write_table

FORMAT = 1
ALIGNMENT_NAME = "alignment.json"

_MANIFEST = "visit"
_INPUT, _PREPROCESSED = "desc-input", "desc-preproc"
_IMAGE_NAMES = {"flair": "{}_FLAIR", "t1": "{}_T1w", "t1ce": "ce-gd_{}_T1w", "t2": "{}_T2w"}  # ce precedes space
_MASKS = {"brain": "label-brain_mask", "tumor": "label-tumor_mask"}
_MASK_TYPES = {"brain": "Brain", "tumor": "Lesion"}
_TISSUE_LABELS, _TUMOR_LABELS = "dseg", "desc-tumor_dseg"
_MAPS = {"regions": "desc-regions_dseg", "dose": "desc-relative_dose", "target": "label-target_mask"}
_ICBM = "space-MNI152NLin2009aSym"
_UNFITTED = "space-individual"  # the template's grid, only centered on the brain


class SessionFiles:
    """The files of one session. Each image has a JSON sidecar, which is written after it."""

    def __init__(self, subject_directory: Path, label: str) -> None:
        self._label, entity = label, f"ses-{to_bids_label(label)}"
        self._prefix = f"{subject_directory / entity / 'anat' / subject_directory.name}_{entity}_"

    def get_mask_path(self, kind: str) -> Path:
        """The "brain" or "tumor" mask, on the grid of the primary image."""
        return self._get_path(_MASKS[kind])

    def read_brain_mask(self) -> Volume:
        volume = read_volume(self.get_mask_path("brain"))
        return volume.with_data(volume.data != 0)

    def exists(self) -> bool:
        return self._get_path(_MANIFEST, ".json").exists()

    def save(self, session: Session) -> None:
        """Write a preprocessed session in its own space, and its manifest last."""
        assert session.corrected_image
        input_suffix = _get_image_suffix(session.primary_column, _INPUT)
        preprocessed = session.images | {session.primary_column: session.corrected_image}
        images = {input_suffix: session.image} | {
            _get_image_suffix(name): image for name, image in preprocessed.items()
        }
        parallel_map(lambda suffix: self._write_image(suffix, images[suffix], SkullStripped=False), images)
        for kind, mask in session.masks.items():
            self._write_image(_MASKS[kind], mask, Type=_MASK_TYPES[kind], Origin=session.sources[kind])
        if session.tumor_labels:
            scheme = session.label_scheme
            self._write_image(_TUMOR_LABELS, session.tumor_labels, LabelScheme=scheme and scheme.name)
            self._write_label_names(_TUMOR_LABELS, session.tumor_labels, scheme.compartments if scheme else {})
        for kind, volume in session.maps.items():
            self._write_image(_MAPS[kind], volume)
        if regions := session.maps.get("regions"):
            self._write_label_names(_MAPS["regions"], regions, {})
        self.save_tissue_labels(session)
        name = self._get_path(input_suffix).name  # `session.name` is the input's path, which must not be published
        manifest = {"name": name, "from_template": session.template_affine, "landmarks": session.landmarks}
        manifest["detected_contrast"] = session.detected_contrast
        write_metadata(self._get_path(_MANIFEST, ".json"), FORMAT, manifest)

    def save_tissue_labels(self, session: Session) -> None:
        if not (labels := session.tissue_labels):
            return
        names = session.tissue_names
        self._write_label_names(_TISSUE_LABELS, labels, names)
        self._write_image(_TISSUE_LABELS, labels, Origin=session.sources["labels"], Names=list(names.items()))

    def load(self) -> Session:
        manifest = read_metadata(self._get_path(_MANIFEST, ".json"), FORMAT)
        primary, input_path = self._find_primary_image(_INPUT)
        image = read_image(input_path)
        sidecars = {
            kind: read_metadata(self._get_path(suffix, ".json"), FORMAT)
            for kind, suffix in (_MASKS | {"labels": _TISSUE_LABELS}).items()
            if self._get_path(suffix).exists()
        }
        secondary_images = {
            contrast: read_image(path)
            for contrast in SECONDARY_CONTRASTS
            if contrast != primary and (path := self._get_path(_get_image_suffix(contrast))).exists()
        }
        landmarks = manifest["landmarks"]
        session = Session(
            manifest["name"],
            image,
            brain_mask=self._read_mask(_MASKS["brain"], image.grid),
            tumor_mask=self._read_mask(_MASKS["tumor"], image.grid) if "tumor" in sidecars else None,
            tissue_labels=read_volume(self._get_path(_TISSUE_LABELS)) if "labels" in sidecars else None,
            tissue_names=dict(sidecars["labels"]["Names"]) if "labels" in sidecars else {},
            landmarks=landmarks and {name: np.array(point) for name, point in landmarks.items()},
            corrected_image=image.with_data(read_image(self._get_path(_get_image_suffix(primary))).data),
            template_affine=np.array(manifest["from_template"]),
            primary_column=primary,
            secondary_images=secondary_images,
            coregistered=frozenset(secondary_images),
            sources={kind: sidecar["Origin"] for kind, sidecar in sidecars.items()},
            paths={primary: input_path},
            label=self._label,
            detected_contrast=manifest.get("detected_contrast"),
        )
        for kind, suffix in _MAPS.items():
            if (path := self._get_path(suffix)).exists():
                volume = read_volume(path)
                maps: dict[str, Any] = {kind: volume.with_data(volume.data.astype(MAP_DTYPES[kind]))}
                session = replace(session, **maps)
        if not self._get_path(_TUMOR_LABELS).exists():
            return session
        labels = image.with_data(read_volume(self._get_path(_TUMOR_LABELS)).data)
        scheme = read_metadata(self._get_path(_TUMOR_LABELS, ".json"), FORMAT)["LabelScheme"]
        return session.with_tumor_labels(labels, scheme and parse_label_scheme(scheme))

    def save_standardized(self, session: Session, affine: np.ndarray, grid: Grid, space: str = _ICBM) -> None:
        """Write the skull-stripped, z-scored image and its masks on `grid`, with the BIDS entity `space`."""
        scan = session.normalized
        masks = {"brain": scan.brain_mask, "tumor": scan.tumor_mask}
        masks = {kind: resample_volume(masks[kind], grid, affine) for kind in session.masks}
        image = resample_volume(scan.image, grid, affine)
        suffix = _get_image_suffix(session.primary_column, f"{space}_{_PREPROCESSED}")
        write_quantized(self._get_path(suffix), image.with_data(image.data * masks["brain"].data))
        # BIDS requires the reference image of a space that is no standard template.
        uri = "bids::" + "/".join(self._get_path(suffix).parts[-4:])
        reference = {} if space == _ICBM else {"SpatialReference": uri}
        write_metadata(self._get_path(suffix, ".json"), FORMAT, {"SkullStripped": True} | reference)
        for kind, mask in masks.items():
            sidecar = {"Type": _MASK_TYPES[kind], "Origin": session.sources[kind]} | reference
            self._write_image(f"{space}_{_MASKS[kind]}", mask, **sidecar)

    def load_standardized(self) -> tuple[Volume, Volume, Volume]:
        """The image, brain mask and tumor mask in ICBM space. The tumor mask is empty if the session has none."""
        space = _UNFITTED if self._get_path(f"{_UNFITTED}_{_MASKS['brain']}").exists() else _ICBM
        image = read_image(self._find_primary_image(f"{space}_{_PREPROCESSED}")[1])
        brain, tumor = (f"{space}_{suffix}" for suffix in _MASKS.values())
        empty = image.with_data(np.zeros(image.grid.shape, bool))
        tumor_mask = self._read_mask(tumor, image.grid) if self._get_path(tumor).exists() else empty
        return image, self._read_mask(brain, image.grid), tumor_mask

    def _find_primary_image(self, entities: str) -> tuple[str, Path]:
        """The contrast and the path of the image with `entities`, which only the primary contrast has."""
        paths = [(name, self._get_path(_get_image_suffix(name, entities))) for name in CONTRASTS]
        return next(((name, path) for name, path in paths if path.exists()), paths[0])

    def _get_path(self, suffix: str, extension: str = ".nii.gz") -> Path:
        return Path(self._prefix + suffix + extension)

    def _write_image(self, suffix: str, volume: Volume, **sidecar: object) -> None:
        write_image(self._get_path(suffix), volume)
        write_metadata(self._get_path(suffix, ".json"), FORMAT, sidecar)

    def _write_label_names(self, suffix: str, labels: Volume, names: Mapping[int, str]) -> None:
        """Every label map needs its own table, or BIDS would have it inherit that of the tissue labels."""
        rows = [(value, names.get(value, str(value))) for value in names or np.setdiff1d(labels.data, 0).tolist()]
        write_table(self._get_path(suffix, ".tsv"), ("index", "name"), rows)

    def _read_mask(self, suffix: str, grid: Grid) -> Volume:
        return Volume(read_volume(self._get_path(suffix)).data != 0, grid)


def _get_image_suffix(contrast: str, entities: str = _PREPROCESSED) -> str:
    return _IMAGE_NAMES[contrast].format(entities)


def get_subject_directory(root: Path, subject: str) -> Path:
    return root / f"sub-{to_bids_label(subject)}"


def find_subject_directory(result_directory: Path) -> Path | None:
    """The subject's directory above intervals/GROUP/ or groups/GROUP/METHOD/. None for a result outside a cohort."""
    return next((path for path in result_directory.parents[1:3] if (path / ALIGNMENT_NAME).exists()), None)


def save_alignment(subject_directory: Path, alignment: LinearAlignment, sessions: Sequence[Session]) -> None:
    """Write each session in ICBM space, and then alignment.json. The sessions must have labels."""
    grid, labels = alignment.grid, [str(session.label) for session in sessions]
    space = _ICBM if any(session.has_template_fit for session in sessions) else _UNFITTED
    for session, affine, label in zip(sessions, alignment.affines, labels, strict=True):
        SessionFiles(subject_directory, label).save_standardized(session, affine, grid, space)
    metadata = {"sessions": labels, "shape": grid.shape, "affine": grid.affine, "linears": alignment.affines}
    write_metadata(subject_directory / ALIGNMENT_NAME, FORMAT, metadata)


def load_alignment(subject_directory: Path, labels: Sequence[str]) -> LinearAlignment:
    """The alignment of the sessions with these `labels`."""
    metadata = read_metadata(subject_directory / ALIGNMENT_NAME, FORMAT)
    affines = [np.array(metadata["linears"][metadata["sessions"].index(label)]) for label in labels]
    return LinearAlignment(Grid(tuple(metadata["shape"]), np.array(metadata["affine"])), affines)
