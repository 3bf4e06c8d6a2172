import numpy as np
import pytest

from regpipe.core.grid import Grid
from regpipe.core.volume import Volume
from regpipe.data.fingerprints import check_training_overlap, compute_image_fingerprint
from regpipe.io.checkpoint import Checkpoint


def compute_array_fingerprint(array):
    return compute_image_fingerprint(Volume(array, Grid(array.shape, np.eye(4))))


def test_fingerprint_ignores_how_a_scan_is_stored_but_not_one_voxel():
    scan = np.random.default_rng(0).integers(0, 900, (5, 6, 7), "i2")
    copies = (scan, scan.astype(">f8"), scan.transpose(2, 0, 1)[::-1], np.pad(scan, 2))
    assert len(set(map(compute_array_fingerprint, copies))) == 1
    other = scan.copy()
    other[2, 3, 4] += 1
    assert compute_array_fingerprint(other) != compute_array_fingerprint(scan)


@pytest.mark.parametrize(
    ("metadata", "expected"),
    [
        ({"data": "simulated"}, []),
        ({"data": "3 groups of 2 patients"}, ["training_unknown"]),
        ({"data": "3 groups of 2 patients", "fingerprints": ["x", "y"]}, []),
        ({"data": "simulated", "fingerprints": ["x", "b"]}, ["training_subject"]),
    ],
)
def test_one_training_scan_marks_its_subject_and_unrecorded_scans_give_a_warning(metadata, expected):
    issues = check_training_overlap(Checkpoint(None, {}, metadata).training_fingerprints, ["a", "b"])
    assert [issue.check for issue in issues] == expected
