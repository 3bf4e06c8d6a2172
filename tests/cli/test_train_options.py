import pytest
from cli_helpers import invoke_cli

import regpipe
from regpipe.cli.train import parse_training_config
from regpipe.io.checkpoint import read_checkpoint
from regpipe.training.config import TrainingConfig


def run_train_command(out, arguments):
    invoke_cli("train", "--simulated", "--threads", "1", "--out", out, *arguments.split())


def test_the_default_transmorph_trains_on_simulated_pairs_of_four_contrasts(tmp_path):
    run_train_command(tmp_path, "--method transmorph --size tiny --spacing 8 --epochs 1 --steps-per-epoch 1")
    checkpoint = read_checkpoint(tmp_path / "weights.safetensors")
    architecture = checkpoint.architecture
    assert (architecture.scans, architecture.contrasts) == (2, ("flair", "t1", "t1ce", "t2"))
    assert (architecture.inception, architecture.affine, checkpoint.metadata["recipe"]["edge_weight"]) == (
        True,
        True,
        0,
    )


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--method vtn --group-size 3", "vtn registers pairs"),
        ("--method vtn --no-inception", "--inception: has no effect on vtn"),
        ("--method vtn --soft-mask sine", "--soft-mask: has no effect without --preserve-tumor-volume"),
        ("--method vtn --contrasts dwi", "'dwi' is unknown"),
        ("--method vtn --recovery-days 4", "--recovery-days: has no effect with --simulated"),
        ("--method unet --size tiny", "--size: has no effect on unet"),
        ("--method unet --preserve-tumor-volume", "unet does not support it"),
        ("--method groupnet --sweep 1,2", "--sweep: has no effect as groupnet learns"),
    ],
)
def test_invalid_training_options_are_rejected(tmp_path, arguments, cause):
    with pytest.raises(regpipe.InputError, match=cause):
        run_train_command(tmp_path / "run", arguments)
    assert not (tmp_path / "run").exists()


def test_train_options_cannot_set_volume_preservation():
    assert parse_training_config("--size tiny --no-affine") == TrainingConfig(size="tiny", affine=False)
    with pytest.raises(regpipe.InputError, match="cannot be set here"):
        parse_training_config("--preserve-tumor-volume")
