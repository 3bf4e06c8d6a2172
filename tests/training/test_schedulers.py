import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from training_helpers import CPU_BACKEND, InterruptionError, build_small_dataset, interrupt_after

from regpipe.io.checkpoint import read_checkpoint
from regpipe.training.config import TrainingConfig
from regpipe.training.loop import train_network


def test_learning_rate_is_halved_after_epochs_without_improvement(tmp_path):
    config = TrainingConfig("unet", spacing=8, epochs=6, steps_per_epoch=1, learning_rate=1e-12, patience=2)
    train_network(build_small_dataset(config), config, tmp_path, CPU_BACKEND)
    rates = EventAccumulator(str(tmp_path / "tensorboard" / "stage1")).Reload().Scalars("training/learning_rate")
    assert [event.value / 1e-12 for event in rates] == pytest.approx([1, 1, 1, 0.5, 0.5, 0.25])


@pytest.mark.parametrize("anneal", [False, True])
def test_a_resumed_run_follows_the_closed_form_schedule(tmp_path, monkeypatch, anneal):
    monkeypatch.setattr("regpipe.training.loop._CHECKPOINT_INTERVAL_STEPS", 1)
    config = TrainingConfig(
        "unet", spacing=8, epochs=6, steps_per_epoch=2, learning_rate=1e-12, patience=2, anneal=anneal
    )
    dataset = build_small_dataset(config)
    for step_count in (5, 4):  # after an epoch without improvement, before and after the first halving
        with pytest.raises(InterruptionError):
            train_network(interrupt_after(dataset, step_count), config, tmp_path, CPU_BACKEND)
    resumed = read_checkpoint(train_network(dataset, config, tmp_path, CPU_BACKEND))
    rates = EventAccumulator(str(tmp_path / "tensorboard" / "stage1")).Reload().Scalars("training/learning_rate")
    expected = np.cos(np.arange(1, 12, 2) / 12 * np.pi / 2) ** 2 if anneal else [1, 1, 1, 0.5, 0.5, 0.25]
    assert [event.value / 1e-12 for event in rates] == pytest.approx(expected)
    assert (
        resumed.checksum
        == read_checkpoint(train_network(dataset, config, tmp_path / "uninterrupted", CPU_BACKEND)).checksum
    )
