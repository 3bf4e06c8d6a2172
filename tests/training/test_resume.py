from dataclasses import replace

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from training_helpers import (
    CPU_BACKEND,
    PAIRWISE_CONFIG,
    TINY_CONFIG,
    InterruptionError,
    build_small_dataset,
    interrupt_after,
    simulate_tumor_crop,
)

from regpipe import InputError
from regpipe.io.checkpoint import read_checkpoint
from regpipe.registration.networks.pairwise import transmorph
from regpipe.training.datasets.pairs import build_pair_dataset
from regpipe.training.loop import RESUME, train_network


def test_interrupted_run_resumes_to_identical_weights(tmp_path, monkeypatch):
    monkeypatch.setattr("regpipe.training.loop._CHECKPOINT_INTERVAL_STEPS", 2)
    dataset = build_small_dataset(TINY_CONFIG)
    uninterrupted = read_checkpoint(train_network(dataset, TINY_CONFIG, tmp_path / "uninterrupted", CPU_BACKEND))
    for step_count in (5, 4):  # within an epoch of the first stage, then of the second
        with pytest.raises(InterruptionError):
            train_network(interrupt_after(dataset, step_count), TINY_CONFIG, tmp_path / "interrupted", CPU_BACKEND)
        assert not (tmp_path / "interrupted" / "weights.safetensors").exists()
    resumed = read_checkpoint(
        train_network(interrupt_after(dataset, 3), TINY_CONFIG, tmp_path / "interrupted", CPU_BACKEND)
    )
    assert resumed.checksum == uninterrupted.checksum

    events = EventAccumulator(str(tmp_path / "interrupted" / "tensorboard" / "stage2")).Reload()
    assert [event.step for event in events.Scalars("validation/score")] == [0, 1]
    with pytest.raises(InputError, match="holds a run with other masking"):
        train_network(dataset, replace(TINY_CONFIG, masking=False), tmp_path / "interrupted", CPU_BACKEND)


def test_interrupted_run_reproduces_stochastic_depth_in_both_stages(tmp_path, monkeypatch):
    monkeypatch.setattr("regpipe.training.loop._CHECKPOINT_INTERVAL_STEPS", 1)
    monkeypatch.setitem(transmorph._SIZES, "tiny", transmorph._SIZES["tiny"]._replace(max_drop_rate=0.5))
    config = replace(PAIRWISE_CONFIG, method="transmorph", spacing=8, steps_per_epoch=3, preserve_tumor_volume=True)
    first, second = (simulate_tumor_crop(seed).stack for seed in (2, 3))
    dataset = build_pair_dataset([lambda: first], [lambda: second], config, "", "")
    uninterrupted = read_checkpoint(train_network(dataset, config, tmp_path / "uninterrupted", CPU_BACKEND))
    for step_count in (2, 2):
        with pytest.raises(InterruptionError):
            train_network(interrupt_after(dataset, step_count), config, tmp_path / "interrupted", CPU_BACKEND)
    assert (
        read_checkpoint(train_network(dataset, config, tmp_path / "interrupted", CPU_BACKEND)).checksum
        == uninterrupted.checksum
    )


def test_the_first_stage_is_frozen_while_the_second_trains(tmp_path):
    dataset = build_small_dataset(TINY_CONFIG)
    with pytest.raises(InterruptionError):
        train_network(interrupt_after(dataset, 6), TINY_CONFIG, tmp_path, CPU_BACKEND)
    first_stage_arrays = read_checkpoint(tmp_path / RESUME).arrays
    final = read_checkpoint(train_network(dataset, TINY_CONFIG, tmp_path, CPU_BACKEND)).arrays
    changed = {
        name.split(".")[1] for name, array in final.items() if (array != first_stage_arrays[f"network/{name}"]).any()
    }
    assert changed == {"1"}


def test_fine_tuned_weights_keep_the_fingerprints_of_their_initial_weights(tmp_path):
    config, initial = replace(TINY_CONFIG, method="unet", epochs=1, steps_per_epoch=1), None
    dataset = build_small_dataset(config)
    for name in "ab":
        named = replace(dataset, fingerprints=frozenset(name))
        initial = read_checkpoint(train_network(named, config, tmp_path / name, CPU_BACKEND, initial))
    assert initial.training_fingerprints == {"a", "b"}
