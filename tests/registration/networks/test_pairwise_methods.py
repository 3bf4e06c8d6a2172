import json
from dataclasses import replace

import numpy as np
import phantom
import pytest
import torch

import regpipe
from regpipe.comparison.metrics.size_ratio import compute_stsr
from regpipe.io.checkpoint import Checkpoint
from regpipe.registration.networks.network import build_network, copy_to_arrays
from regpipe.training.config import TrainingConfig

TINY_CONFIG = TrainingConfig("transmorph", spacing=6, size="tiny", contrasts="flair")


@pytest.fixture(scope="module")
def scans():
    return phantom.simulate_series(2)


def write_weights(directory, displacement=(0, 0, 0), **changes):
    """Write an untrained network. A transmorph predicts `displacement` everywhere, in voxels along S, A and R."""
    architecture = replace(TINY_CONFIG, **changes).build_architecture({2})
    model = build_network(architecture, "cpu")
    if architecture.method == "transmorph":
        model.stages[-1].head.bias.data = torch.tensor(displacement, dtype=torch.float32)
    Checkpoint(architecture, copy_to_arrays(model.state_dict()), {}).write(directory / "w.safetensors")
    return {"method": architecture.method, "weights": directory / "w.safetensors"}


def test_without_linear_alignment_the_prediction_is_the_full_transform(tmp_path):
    upright = phantom.build_centered_affine(phantom.SHAPE, np.diag([-2.0, 2.0, 2.2]))
    scans = [
        phantom.simulate_scan(pose=phantom.build_rigid_affine(shift=shift), affine=upright)
        for shift in ((0, 0, 0), (3, 0, -6))
    ]
    network_options = write_weights(tmp_path, (1, 0, -0.5), affine=False, contrasts="flair,t2")
    t2 = [scan.image for scan in scans]
    result = regpipe.register(**phantom.build_inputs(scans), t2=t2, **network_options, refine=False)
    assert phantom.compute_landmark_error(result, scans) < 0.05
    assert json.loads(result.save(tmp_path / "out", report=False).read_text())["contrasts"] == ["flair", "t2"]


def test_distant_headers_cause_a_warning_without_linear_alignment(tmp_path):
    translation = phantom.build_rigid_affine(shift=(25, 0, 0))
    scans = [
        phantom.simulate_scan(),
        phantom.simulate_scan(pose=translation, affine=translation @ phantom.OBLIQUE_AFFINE),
    ]
    result = regpipe.register(**phantom.build_inputs(scans), **write_weights(tmp_path, affine=False), refine=False)
    assert any(issue.session == "scan 2" and "its header puts it 25 mm" in issue.message for issue in result.issues)


def test_refinement_preserves_tumor_volume_if_requested(tmp_path, scans):
    network_options = write_weights(tmp_path, method="vtn", preserve_tumor_volume=True)
    result = regpipe.register(**phantom.build_inputs(scans), **network_options, preserve_tumor_volume=True)
    assert result.provenance["preserve_tumor_volume"] is True
    assert compute_stsr(*result.scans) < 1.2


def test_solver_refines_a_pairwise_prediction(tmp_path, scans):
    result = regpipe.register(**phantom.build_inputs(scans), **write_weights(tmp_path, (0.3, 0, 0)))
    assert "preserve_tumor_volume" not in result.provenance
    assert phantom.compute_landmark_error(result, scans) < 0.6
    assert compute_stsr(*result.scans) > 1.5


@pytest.mark.parametrize(
    ("config_changes", "arguments", "cause"),
    [
        ({}, {"scans": ["a.nii", "b.nii", "c.nii"]}, "transmorph registers two scans, not 3"),
        ({}, {"preserve_tumor_volume": True}, "trained without --preserve-tumor-volume"),
        ({"preserve_tumor_volume": True}, {}, "add --preserve-tumor-volume"),
        ({"contrasts": None}, {}, "has no t1, but these transmorph weights were trained on flair, t1, t1ce, t2"),
        ({"contrasts": None}, {"contrasts": "flair"}, "t1 cannot be omitted"),
        (None, {"method": "vtn"}, "has to be trained"),
        (None, {"method": "greedy", "preserve_tumor_volume": True}, "greedy does not support it"),
        (None, {"method": "groupnet", "preserve_tumor_volume": True}, "groupnet does not support it"),
    ],
)
def test_unsupported_inputs_and_options_are_rejected(tmp_path, scans, config_changes, arguments, cause):
    network_options = {} if config_changes is None else write_weights(tmp_path, **config_changes)
    with pytest.raises(regpipe.InputError, match=cause):
        regpipe.register(**phantom.build_inputs(scans) | network_options | arguments)
