"""`regpipe register` and `regpipe run` on the same files of a real subject, with default options."""

import csv
import json

import numpy as np
import pytest

import regpipe
from regpipe.io.images.itk import read_field

WEEKS = (13, 45, 49)
FILES = {"flair": "flair", "brain_mask": "brain", "tumor_mask": "seg_hdglio"}


def read_rows(path):
    with path.open() as file:
        return list(csv.DictReader(file))


@pytest.fixture(scope="module")
def results(tmp_path_factory, shared_directory, regpipe_run):
    """The directories of `register`'s result, of the pipeline's interval, and of its group."""
    directory = tmp_path_factory.mktemp("followup")
    paths = {
        column: [shared_directory / f"data/followup/week-{week:03}/{name}.nii.gz" for week in WEEKS]
        for column, name in FILES.items()
    }
    days = [7 * week for week in WEEKS]
    rows = [",".join(map(str, ["048", *row])) for row in zip(WEEKS, days, *paths.values(), strict=True)]
    (directory / "scans.csv").write_text("\n".join([",".join(["subject", "session", "date", *FILES]), *rows]))
    run = regpipe_run(directory, "--input", "scans.csv")
    assert run.status == 0

    masks = {"brain_masks": paths["brain_mask"], "tumor_masks": paths["tumor_mask"]}
    regpipe.register(paths["flair"], dates=days, device="cpu", **masks).save(directory / "register")
    (interval,), (group,) = run.outdir.glob("sub-048/intervals/*"), run.outdir.glob("sub-048/groups/*/solver")
    return directory / "register", interval, group


@pytest.mark.parametrize("direction", ["to_mean", "from_mean"])
def test_the_fields_are_equal(results, direction):
    for number in (1, 2, 3):
        expected, *others = (read_field(path / f"scan{number}_{direction}.nii.gz") for path in results)
        for vectors, grid in others:
            assert grid.matches(expected[1])
            np.testing.assert_allclose(vectors, expected[0], atol=0.01)


def test_the_growth_is_equal(results):
    registered, interval = (read_rows(path / "growth.csv") for path in results[:2])
    assert [row["days"] for row in interval] == ["224", "252"]
    assert float(interval[1]["change_ml"]) > 10
    for expected, row in zip(registered, interval, strict=True):
        assert row["csf_source"] == expected["csf_source"]
        for column in (name for name in row if "_ml" in name or "_mm" in name):
            assert float(row[column]) == pytest.approx(float(expected[column]), abs=0.05), column


def test_a_real_progression_raises_no_quality_issue(results):
    assert json.loads((results[0] / "result.json").read_text())["issues"] == []
    assert json.loads((results[1] / "interval.json").read_text())["issues"] == []
