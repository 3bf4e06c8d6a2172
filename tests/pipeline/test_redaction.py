from dataclasses import replace

import phantom
import pytest

import regpipe
from regpipe.data.quality import QualityIssue
from regpipe.pipeline.redaction import redact_paths


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("/data/Jo Doe/a b.nii: is empty", "flair: is empty"),
        ("/data/Jo Doe/a b.nii.mask: is empty", "tumor_mask: is empty"),
        ("cannot open '/scratch/Jo O'Neil/x.nii' (errno 2)", "cannot open '<path>' (errno 2)"),
        ("/tmp: full; --out=/a/b", "<path>: full; --out=<path>"),
        *((text, text) for text in ("3 ml/day, 1 / 2", "sub-1/ses-2: no FLAIR", "see https://example.org/a/b")),
    ],
)
def test_only_absolute_paths_are_replaced(text, expected):
    names = {"/data/Jo Doe/a b.nii": "flair", "/data/Jo Doe/a b.nii.mask": "tumor_mask", "1": "t1"}
    assert redact_paths(text, names) == expected


def test_a_saved_result_names_no_input_by_its_path(tmp_path):
    (directory := tmp_path / "Jo Doe").mkdir()
    arguments = phantom.save_scans(phantom.simulate_series(2), directory)
    result = regpipe.register(arguments[:2], brain_masks=arguments[3:5], method="affine")
    issue = QualityIssue("duplicate", f"equals {arguments[0]}", session="scan 2")
    replace(result, issues=(issue,)).save(tmp_path / "out")
    for text in ((tmp_path / "out" / name).read_text() for name in ("result.json", "report.html")):
        assert "equals flair of scan 1" in text
        assert str(directory) not in text
