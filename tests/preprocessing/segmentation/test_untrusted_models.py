"""A model's files cannot run code. The test payloads would only create a file in the test's directory."""

import json
import pickle
from collections import OrderedDict

import numpy as np
import pytest
from preprocessing.segmentation.fakes import FileCreator, write_nnunet_model, write_published_models
from requirements import install_tool

from regpipe.errors import InputError, ToolError
from regpipe.preprocessing.segmentation.models.nnunet_v1 import sanitize_model_info
from regpipe.preprocessing.segmentation.models.published import HD_BET, HD_GLIO
from regpipe.preprocessing.segmentation.segmenters import HdBet, HdGlio, load_segmenter
from regpipe.preprocessing.segmentation.work_directory import open_work_directory

ARCHITECTURE = {
    "network_class_name": "dynamic_network_architectures.architectures.unet.ResidualEncoderUNet",
    "arch_kwargs": {
        "conv_op": "torch.nn.modules.conv.Conv3d",
        "norm_op": "torch.nn.modules.instancenorm.InstanceNorm3d",
        "dropout_op": None,
        "nonlin": "torch.nn.LeakyReLU",
    },
    "_kw_requires_import": ["conv_op", "norm_op", "dropout_op", "nonlin"],
}


def write_model_info(path, protocol=4, name="nnUNetTrainerV2", **plans):
    path.write_bytes(pickle.dumps(OrderedDict(init=("plans.pkl", 0), name=name, plans=plans), protocol))
    return path


def test_an_nnunet_v2_checkpoint_cannot_run_code(tmp_path, monkeypatch):
    import torch

    install_tool(HdBet.tool)
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    directory, marker = write_published_models(tmp_path) / HD_BET.name, tmp_path / "marker"
    torch.save({"network_weights": FileCreator(marker)}, checkpoint := directory / HD_BET.files[0])
    with open_work_directory("HD-BET") as work_directory, pytest.raises(ToolError, match=r"final\.pth: .* run code"):
        HdBet(directory)._predict_labels(work_directory, [tmp_path / "flair.nii.gz"], "cpu")
    assert not marker.exists()
    torch.load(checkpoint, weights_only=False)
    assert marker.exists()


@pytest.mark.parametrize("protocol", [3, 4, 5])
def test_hd_glio_plans_keep_their_values_but_not_the_path_of_a_pickle(tmp_path, protocol):
    matrix = np.asfortranarray(np.arange(6, dtype=">f4").reshape(2, 3))
    plans = {"matrix": matrix, "size": np.array([3, 4]), "mean": np.float64(0.25), "schemes": OrderedDict({0: "nonCT"})}
    info = pickle.loads(sanitize_model_info(write_model_info(tmp_path / "info.pkl", protocol, **plans)))
    assert (info["name"], info["init"]) == ("nnUNetTrainerV2", (None, 0))
    np.testing.assert_equal(info["plans"], plans)
    assert info["plans"]["size"].dtype == np.int64


def test_hd_glio_plans_cannot_run_code(tmp_path):
    directory, marker = write_published_models(tmp_path) / HD_GLIO.name, tmp_path / "marker"
    write_model_info(directory / HD_GLIO.files[1], stage=FileCreator(marker))
    with open_work_directory("HD-GLIO") as work_directory, pytest.raises(InputError, match=r"pkl: .*imports pathlib"):
        HdGlio(directory)._predict_labels(work_directory, [], "cpu")
    assert not marker.exists()


@pytest.mark.parametrize(
    "fields", [{"name": "load_pickle"}, {"preprocessor_name": "load_pickle"}, {"sizes": np.array([None])}]
)
def test_hd_glio_plans_with_other_functions_or_object_arrays_are_rejected(tmp_path, fields):
    with pytest.raises(InputError, match=r"info\.pkl: is damaged, or could run code"):
        sanitize_model_info(write_model_info(tmp_path / "info.pkl", **fields))


@pytest.mark.parametrize("name", ["hd-bet", "nnunet"])
@pytest.mark.parametrize(
    ("key", "configuration"),
    [
        ("network_class_name", {"architecture": ARCHITECTURE | {"network_class_name": "builtins.print"}}),
        ("nonlin", {"architecture": {"arch_kwargs": {"nonlin": "torch.load"}}}),
        ("_kw_requires_import", {"architecture": {"_kw_requires_import": {"block": 1}}}),
        ("preprocessor_name", {"preprocessor_name": "load_pickle"}),
        ("normalization_schemes", {"normalization_schemes": ["ZScoreNormalization", "load_pickle"]}),
        ("resampling_fn_seg", {"resampling_fn_seg": "deepcopy"}),
    ],
)
def test_plans_may_name_only_known_components(tmp_path, name, key, configuration):
    directory = write_nnunet_model(tmp_path, folds=["all"])
    configurations = {"3d_fullres": {"architecture": ARCHITECTURE, "preprocessor_name": "DefaultPreprocessor"}}
    (directory / "plans.json").write_text(json.dumps({"configurations": configurations}))
    assert load_segmenter(name, directory).name == name
    configurations["derived"] = {"inherits_from": "3d_fullres"} | configuration
    (directory / "plans.json").write_text(json.dumps({"configurations": configurations}))
    with pytest.raises(InputError, match=f"plans.json: {key} "):
        load_segmenter(name, directory)
