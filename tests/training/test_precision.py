from dataclasses import replace

import pytest
from training_helpers import (
    CPU_BACKEND,
    TINY_CONFIG,
    build_small_dataset,
)

from regpipe.data.methods import PAIRWISE
from regpipe.io.checkpoint import read_checkpoint
from regpipe.training.loop import RESUME, train_network


def test_divergence_raises_before_a_checkpoint_is_written(tmp_path, torch_device):
    config = replace(TINY_CONFIG, method="unet", smoothness=float("nan"), steps_per_epoch=1)
    with pytest.raises(RuntimeError, match="non-finite"):
        train_network(build_small_dataset(config), config, tmp_path, torch_device)
    assert not (tmp_path / RESUME).exists()


@pytest.mark.parametrize("method", ["unet-2stage", "groupnet", *PAIRWISE])
def test_mixed_precision_training_follows_full_precision_on_the_cpu(tmp_path, torch_device, method):
    config = replace(TINY_CONFIG, method=method, spacing=4, epochs=1, steps_per_epoch=2)
    if method in PAIRWISE:
        config = replace(config, size="tiny", spacing=8, steps_per_epoch=1, edge_weight=1, preserve_tumor_volume=True)
    dataset = build_small_dataset(config)
    baseline = train_network(dataset, config, tmp_path / "plain", CPU_BACKEND)
    mixed = train_network(dataset, replace(config, mixed_precision=True), tmp_path / "mixed", torch_device)
    scores = [read_checkpoint(path).metadata["validation"]["score"] for path in (baseline, mixed)]
    assert scores[1] == pytest.approx(scores[0], rel=0.03)
