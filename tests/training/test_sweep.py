import csv
from dataclasses import replace
from functools import partial

import pytest
from training_helpers import (
    CPU_BACKEND,
    TINY_CONFIG,
    build_small_dataset,
)

from regpipe.errors import InputError
from regpipe.io.checkpoint import read_checkpoint
from regpipe.training.loop import train_network
from regpipe.training.sweep import run_sweep


def test_sweep_trains_once_per_smoothness(tmp_path):
    config = replace(TINY_CONFIG, method="unet", epochs=1, steps_per_epoch=8)
    dataset = build_small_dataset(config)
    train = partial(train_network, dataset, backend=CPU_BACKEND)
    table = run_sweep(train, config, [0, 1000], tmp_path)
    unregularized, regularized = csv.DictReader(table.read_text().splitlines())
    assert float(regularized["roughness"]) < float(unregularized["roughness"])
    assert read_checkpoint(tmp_path / regularized["weights"]).metadata["recipe"]["smoothness"] == 1000
    assert len(run_sweep(train, config, [0], tmp_path).read_text().splitlines()) == 2


def test_a_users_table_is_rejected_before_training(tmp_path):
    (tmp_path / "sweep.csv").write_text("smoothness,note\n")
    with pytest.raises(InputError, match=r"sweep\.csv: is not an output"):
        run_sweep(lambda *_: pytest.fail("training started"), TINY_CONFIG, [1], tmp_path)
