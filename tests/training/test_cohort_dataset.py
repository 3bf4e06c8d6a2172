from dataclasses import replace

import numpy as np
import phantom
import pytest

import regpipe
from regpipe.data.alignment import LinearAlignment
from regpipe.io.derivatives import SessionFiles, save_alignment
from regpipe.training.config import TrainingConfig
from regpipe.training.datasets.cohort import AlignedGroup, build_cohort_dataset

TINY_CONFIG = TrainingConfig("transmorph", spacing=6, size="tiny", contrasts="flair")


def test_cohort_pairs_are_resampled_with_or_without_their_alignment(tmp_path):
    scans = [phantom.simulate_scan(), phantom.simulate_scan(pose=phantom.build_rigid_affine(shift=(8, 0, 0)))]
    result = regpipe.register(**phantom.build_inputs(scans), method="affine")
    sessions = [
        replace(
            session,
            label=label,
            corrected_image=session.image,
            template_affine=np.eye(4),
            secondary_images={"t1": session.image},
        )
        for label, session in zip("ab", (scan.session for scan in result.scans), strict=True)
    ]
    for session in sessions:
        SessionFiles(tmp_path, session.label).save(session)
    save_alignment(tmp_path, LinearAlignment(result.scans[0].grid, [scan.affine for scan in result.scans]), sessions)

    def compute_correlation(**changes):
        pair = [AlignedGroup(tmp_path, ["a", "b"])]
        stack = build_cohort_dataset(pair, pair, replace(TINY_CONFIG, **changes)).validation[0]().stack
        return np.corrcoef([image.ravel() for image in stack.secondary_images["t1"].values()])[0, 1]

    assert compute_correlation(contrasts="t1") > 0.95
    assert compute_correlation(contrasts="t1", affine=False) < 0.6
    with pytest.raises(regpipe.InputError, match="has no t2 image"):
        compute_correlation(contrasts="t2")
