import csv
import shutil

import numpy as np
import pytest
from cli_helpers import invoke_cli
from scipy.stats import wilcoxon

from regpipe.comparison.metrics.landmarks import LandmarkScore
from regpipe.errors import InputError
from regpipe.io.checkpoint import read_checkpoint
from regpipe.pipeline.bratsreg.paper_comparison import LINEAR, SOLVER, UNREGISTERED, VARIANTS, format_paper_table
from regpipe.training.config import TrainingConfig

TINY_OPTIONS = ["--size", "tiny", "--spacing", 8, "--epochs", 1, "--learning-rate", 1e-6]


def test_one_command_trains_six_different_networks_and_scores_an_unseen_case(resections, tmp_path):
    invoke_cli("brats-table", resections, "--out", tmp_path, *TINY_OPTIONS)
    trained = [read_checkpoint(path) for path in tmp_path.glob("*/weights.safetensors")]
    assert {
        (c.architecture.affine, c.architecture.inception, c.metadata["recipe"]["edge_weight"]) for c in trained
    } == {(affine, *rest) for affine in (False, True) for rest in ((False, 0), (True, 0), (True, 1))}
    split, scores = (
        list(csv.DictReader((tmp_path / n).read_text().splitlines())) for n in ("split.csv", "per_case.csv")
    )
    assert [row["side"] for row in split] == ["training", "validation", "test"]
    assert {row["case"] for row in scores} == {split[2]["folder"]}
    errors = {row["row"]: float(row["median_mm"]) for row in scores}
    assert errors[SOLVER] < errors[LINEAR] < errors[UNREGISTERED] - 1
    for variant in VARIANTS:  # after one small step, and without refinement, each is still the identity
        assert errors[variant.title] == pytest.approx(errors[LINEAR if variant.affine else UNREGISTERED], abs=0.05)
    assert f"| Solver | {errors[SOLVER]:.2f} |" in (tmp_path / "table.md").read_text()

    # The weights give the same row through `brats-reg`, whose second run registers nothing.
    weights, out, write_times = tmp_path / "transmorph-inception/weights.safetensors", tmp_path / "out", set()
    options = ["--method", "transmorph", "--weights", weights, "--no-refine", "--no-optional-files"]
    for _ in range(2):
        invoke_cli("brats-reg", resections / split[2]["folder"], "--out", out, *options)
        write_times.add(next(out.glob("Bra*.csv")).stat().st_mtime_ns)
    row = next(csv.DictReader((out / "scores.csv").read_text().splitlines()))
    assert float(row["median_mm"]) == pytest.approx(errors[VARIANTS[1].title], abs=1e-3)
    assert len(write_times) == 1

    invoke_cli("brats-reg", resections / split[0]["folder"], "--out", out, *options)
    (row,) = csv.DictReader((out / "scores.csv").read_text().splitlines())
    assert (row["status"], row["median_mm"]) == ("training case", "")


@pytest.mark.parametrize("cause", ["a test case needs it", "is a copy of"])
def test_unusable_test_cases_are_rejected_before_training(resections, tmp_path, cause):
    test = shutil.copytree(resections / "BraTSReg_001", tmp_path / "BraTSReg_001")
    if "needs" in cause:
        (test / "BraTSReg_001_00_0000_landmarks.csv").unlink()
    with pytest.raises(InputError, match=f"no test case can be used\n.*{cause}"):
        invoke_cli("brats-table", resections, "--out", tmp_path / "out", "--test", test, *TINY_OPTIONS)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("name", ["table.md", "split.csv", "per_case.csv"])
def test_a_file_of_the_user_is_not_overwritten(resections, tmp_path, name):
    (tmp_path / name).write_text("original")
    with pytest.raises(InputError, match=f"{name}: is not an output of this command"):
        invoke_cli("brats-table", resections, "--out", tmp_path, *TINY_OPTIONS)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["original"]


def test_an_ablation_compares_the_right_rows():
    titles = [UNREGISTERED, LINEAR, SOLVER, *(variant.title for variant in VARIANTS)]
    medians = dict(zip(titles, np.random.default_rng(0).uniform(1, 5, (9, 8)), strict=True))
    scores = {str(case): {title: LandmarkScore(medians[title][case], 0, 0) for title in titles} for case in range(8)}
    before, after = medians["TransMorph, with affine"], medians["TransMorph + Inception, with affine"]
    cells = f"{np.mean(after - before):+.2f} | {sum(after < before)} of 8 | {wilcoxon(before, after).pvalue:.2g}"
    assert f"| Inception, with affine | {cells} | -1.15 |" in format_paper_table(
        scores, TrainingConfig(), {"training": 5}, []
    )
