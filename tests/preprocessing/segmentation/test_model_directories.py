import json
import shutil
import subprocess
import sys

import pytest
from preprocessing.segmentation.fakes import read_tree, write_nnunet_model, write_published_models

from regpipe.errors import InputError
from regpipe.preprocessing.segmentation.models.nnunet import list_folds, read_non_tumor_labels
from regpipe.preprocessing.segmentation.segmenters import load_segmenter, select_segmenters


@pytest.fixture
def models(tmp_path):
    return write_published_models(tmp_path / "models")


def test_models_select_hd_bet_and_hd_glio_and_a_tumor_model_replaces_hd_glio(models, tmp_path):
    tumor_model = write_nnunet_model(tmp_path / "tumor_model")

    def select_names(*directories):
        return [segmenter.name for segmenter in select_segmenters(*directories)]

    assert select_names(None, None) == []
    assert select_names(models, None) == ["hd-bet", "hd-glio"]
    assert select_names(models, tumor_model) == ["hd-bet", "nnunet"]
    assert select_names(None, tumor_model) == ["nnunet"]
    for segmenter in (*select_segmenters(models, None), *select_segmenters(None, tumor_model)):
        assert load_segmenter(segmenter.name, segmenter.directory) == segmenter


@pytest.mark.parametrize("absent", ["hd-bet", "hd-glio"])
def test_one_model_suffices_until_the_other_is_needed(models, absent):
    shutil.rmtree(models / absent)
    segmenters = {segmenter.name: segmenter for segmenter in select_segmenters(models, None)}
    with pytest.raises(InputError, match=f"no such directory.*regpipe fetch-models {models} --only {absent}"):
        segmenters.pop(absent).check_model()
    segmenters.popitem()[1].check_model()


def test_empty_models_directory_is_rejected_with_the_fetch_command(tmp_path):
    with pytest.raises(InputError, match=r"hd-bet: no such directory.*regpipe fetch-models"):
        select_segmenters(tmp_path, None)
    assert not read_tree(tmp_path)


@pytest.mark.parametrize(
    "file",
    ["hd-bet/fold_all/checkpoint_final.pth", "hd-bet/plans.json", "hd-glio/fold_0/model_final_checkpoint.model.pkl"],
)
@pytest.mark.parametrize("damage", ["truncated", "emptied", "removed"])
def test_damaged_file_is_named(models, file, damage):
    path = models / file
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2 if damage == "truncated" else 0])
    if damage == "removed":
        path.unlink()
    name = file.split("/")[0]
    with pytest.raises(InputError, match=f"{file}: {'no such file' if damage == 'removed' else 'is truncated'}"):
        load_segmenter(name, models / name)


def test_hd_glio_version_1_is_rejected(models):
    (models / "hd-glio" / "version").write_text("1")
    with pytest.raises(InputError, match="not version 2"):
        load_segmenter("hd-glio", models / "hd-glio")


def test_other_layouts_are_rejected(models, tmp_path):
    for directory in (models, models / "hd-glio"):
        with pytest.raises(InputError, match=r"dataset\.json: no such file; an nnU-Net v2 model is the directory"):
            select_segmenters(None, directory)
    with pytest.raises(InputError, match="has no fold"):
        select_segmenters(None, write_nnunet_model(tmp_path / "untrained", folds=()))
    (write_nnunet_model(tmp_path / "unfinished") / "fold_1").mkdir()
    with pytest.raises(InputError, match=r"fold_1/checkpoint_final\.pth: no such file"):
        select_segmenters(None, tmp_path / "unfinished")


@pytest.mark.parametrize(("present", "expected"), [([0, 10, 2, "all"], ["0", "2", "10"]), (["all"], ["all"])])
def test_numbered_folds_take_precedence_over_all(tmp_path, present, expected):
    assert list_folds(write_nnunet_model(tmp_path, folds=present)) == expected


@pytest.mark.parametrize(
    "channels",
    [
        ("t1c", "t1n", "t2f", "t2w"),
        ("T1Gd", "T1w", "FLAIR", "T2w"),
        ("T1-CE", "T1", "T2-FLAIR", "T2"),
        ("cT1", "T1 native", "t2_flair", "T2 weighted"),
        ("T1_post", "T1_pre", "Flair", "t2"),
    ],
)
def test_common_channel_names_are_recognized(tmp_path, channels):
    assert load_segmenter("nnunet", write_nnunet_model(tmp_path, channels)).contrasts == ("t1ce", "t1", "flair", "t2")


def test_channels_are_ordered_by_index(tmp_path):
    dataset = {"channel_names": {"1": "FLAIR", "0": "T2"}, "labels": {"background": 0, "tumor": 1}}
    (write_nnunet_model(tmp_path) / "dataset.json").write_text(json.dumps(dataset))
    assert load_segmenter("nnunet", tmp_path).contrasts == ("t2", "flair")


@pytest.mark.parametrize(
    ("channels", "cause"),
    [
        (["FLAIR", "ADC"], "channel 'ADC' is not a known"),
        (["T2*"], r"channel 'T2\*' is not a known"),
        (["zscore"], "channel 'zscore' is not a known"),
        (["t2f", "FLAIR"], "several channels map to flair"),
        ([], "channel_names must name"),
    ],
)
def test_unknown_channels_are_rejected(tmp_path, channels, cause):
    with pytest.raises(InputError, match=f"dataset.json: {cause}"):
        load_segmenter("nnunet", write_nnunet_model(tmp_path, channels))


@pytest.mark.parametrize(
    ("labels", "order", "expected"),
    [
        ({"NETC": 1, "SNFH": 2, "ET": 3, "RC": 4}, None, [4]),
        ({"oedema": 1, "non-enhancing tumour": 2, "empty": 3, "Enhancing": "4", "ignore": 5}, None, [3]),
        ({"brain": 1, "brain tumor": 2, "resection_cavity": 3, "non-tumor": 4, "NecroticCore": 5}, None, [1, 3, 4]),
        ({"foreground": 1}, None, []),
        ({"whole tumor": [1, 2, 3], "cavity": [4], "tumor core": [1, 3], "ET": 3}, [2, 4, 1, 3], [4]),
    ],
)
def test_non_tumor_labels_are_recognized(tmp_path, labels, order, expected):
    assert read_non_tumor_labels(write_nnunet_model(tmp_path, labels=labels, regions_class_order=order)) == expected


@pytest.mark.parametrize(
    ("labels", "cause"),
    [
        ({"label 1": 1, "label 2": 2}, "unclear whether label 'label 1'"),
        ({"edema": 1, "necrotic cavity": 2}, "unclear whether label 'necrotic cavity'"),
        ({"white matter lesion": 1}, "unclear"),
        ({"tumor": 1, "cavity": 1}, "unclear whether label 'tumor or cavity'"),
        ({"brain": 1}, "none of its labels is a tumor"),
        ({"whole tumor": [1, 2]}, "regions_class_order"),
        ({"tumor": None}, "must map names to numbers"),
    ],
)
def test_ambiguous_labels_are_rejected(tmp_path, labels, cause):
    with pytest.raises(InputError, match=cause):
        load_segmenter("nnunet", write_nnunet_model(tmp_path, labels=labels))


def test_selecting_segmenters_imports_no_slow_library(models):
    code = f"""
import pathlib, sys
import regpipe.preprocessing.segmentation.tissue.labels
from regpipe.preprocessing.segmentation.segmenters import select_segmenters
assert select_segmenters(pathlib.Path({str(models)!r}), None)[0].tool.is_installed
print(*sorted({{"torch", "scipy", "nibabel", "numba", "ants", "fsl"}} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""
