"""Recognizing the scans that a network was trained on, without naming their subjects."""

from collections.abc import Collection, Iterable
from hashlib import sha256

import numpy as np

from regpipe.core.volume import Volume
from regpipe.data.quality import QualityIssue


def compute_image_fingerprint(image: Volume) -> str:
    """A digest of the sorted non-zero voxels, so that file format, header, axis order and padding have no effect."""
    return sha256(np.sort(image.data[image.data != 0].astype("<f4")).data).hexdigest()[:16]


def check_training_overlap(trained: Collection[str] | None, fingerprints: Iterable[str]) -> list[QualityIssue]:
    """Compare one subject's `fingerprints` with those that weights were `trained` on, which are None if unknown.

    `fingerprints` is not consumed if `trained` is empty, so a lazy one costs nothing for other methods.
    """
    if trained is None:
        message = "the weights are from regpipe 0.1.0 and record no training scans, so these may be among them"
        return [QualityIssue("training_unknown", message)]
    if trained and any(fingerprint in trained for fingerprint in fingerprints):
        message = "the weights were trained or validated on this subject, so its metrics overstate their accuracy"
        return [QualityIssue("training_subject", message)]
    return []
