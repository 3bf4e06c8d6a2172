"""The challenge's submission files for one case. In their names, f2b maps points from follow-up to baseline."""

from collections.abc import Callable

import numpy as np

from regpipe.core.displacement import DisplacementField
from regpipe.core.resampling import warp_volume
from regpipe.data.contrasts import CONTRASTS
from regpipe.data.registration import RegisteredScan, Registration
from regpipe.io.bratsreg.sessions import Landmarks
from regpipe.io.images.itk import write_field
from regpipe.io.images.nifti import write_quantized
from regpipe.io.landmarks import write_landmarks
from regpipe.io.outputs import OutputDirectory

_OPTIONAL_SUFFIXES = ("df_b2f", "df_f2b", *(f"{contrast}_f2b" for contrast in CONTRASTS))
_QUANTIZATION_MM = 2**-10  # quantized fields compress much better


def get_submission_names(case_name: str, optional_files: bool) -> dict[str, str]:
    suffixes = ("detj", *_OPTIONAL_SUFFIXES) if optional_files else ("detj",)
    return {"landmarks": f"{case_name}.csv"} | {suffix: f"{case_name}_{suffix}.nii.gz" for suffix in suffixes}


def transform_landmarks(registration: Registration) -> Landmarks:
    """The follow-up's landmarks in the baseline's space, in RAS mm."""
    baseline, follow_up = registration.scans
    landmarks = follow_up.session.landmarks or {}
    points = _compose_transform(follow_up, baseline)(np.transpose(list(landmarks.values())))
    return dict(zip(landmarks, points.T, strict=True))


def write_submission(registration: Registration, output: OutputDirectory, case_name: str, optional_files: bool) -> None:
    """The landmarks and the Jacobian determinant, and as `optional_files` both fields and the warped contrasts."""
    baseline, follow_up = registration.scans
    b2f, names = _build_dense_field(baseline, follow_up), get_submission_names(case_name, optional_files)
    with output.write(names["landmarks"]) as temporary_directory:
        paths = {key: temporary_directory / name for key, name in names.items()}
        write_landmarks(paths["landmarks"], transform_landmarks(registration))
        write_quantized(paths["detj"], b2f.compute_jacobian())
        if optional_files:
            for key, field in (("df_b2f", b2f), ("df_f2b", _build_dense_field(follow_up, baseline))):
                write_field(paths[key], np.rint(field.vectors / _QUANTIZATION_MM) * _QUANTIZATION_MM, field.grid)
            for contrast, image in follow_up.session.images.items():
                write_quantized(paths[f"{contrast}_f2b"], warp_volume(image, b2f, b2f.grid))


def _compose_transform(source: RegisteredScan, target: RegisteredScan) -> Callable[[np.ndarray], np.ndarray]:
    return lambda points: target.to_mean(source.from_mean(points))


def _build_dense_field(source: RegisteredScan, target: RegisteredScan) -> DisplacementField:
    """On the grid of `source`. It maps the points of `source`, and therefore resamples the images of `target`."""
    return DisplacementField.from_function(_compose_transform(source, target), source.session.image.grid)
