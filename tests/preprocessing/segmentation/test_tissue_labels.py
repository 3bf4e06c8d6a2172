import tempfile
from dataclasses import replace

import numpy as np
import pytest
from preprocessing.segmentation.fakes import read_tree, write_program
from preprocessing.segmentation.tiny_models import simulate_session
from requirements import install_tool

from regpipe.core.resampling import resample_volume
from regpipe.core.threads import limit_threads
from regpipe.data.options import Options
from regpipe.errors import ImplausibleError, InputError
from regpipe.io import icbm
from regpipe.io.session import read_session
from regpipe.preprocessing.coregistration.contrasts import coregister_contrasts
from regpipe.preprocessing.normalization import normalize_session
from regpipe.preprocessing.segmentation.tissue.labels import TISSUE_TOOLS, segment_tissue

GM, WM, CSF = 1, 2, 3

# A fake FAST, as documented: options first, voxels above 0 as the mask, and classes from dark to bright for -t 1.
_FAST = """
import getopt, os, sys
import nibabel as nib, numpy as np
from scipy.cluster.vq import kmeans2
options, [path] = getopt.getopt(sys.argv[1:], "t:n:o:N", ["out=", "class=", "type=", "nobias", "nopve"])
options = dict(options)
assert (options["--class"], options["-t"]) == ("3", "1")
image = nib.load(path)
values = image.get_fdata()
assert values.min() == 0
labels = np.zeros(values.shape, "i4")
labels[values > 0] = 1 + kmeans2(values[values > 0], np.percentile(values[values > 0], [2, 40, 90]), minit="matrix")[1]
extension = {"NIFTI": ".nii", "NIFTI_GZ": ".nii.gz"}[os.environ["FSLOUTPUTTYPE"]]
nib.save(nib.Nifti1Image(labels, image.affine), options["--out"] + "_seg" + extension)
"""


@pytest.fixture(autouse=True)
def installed_tools(tmp_path, monkeypatch):
    write_program(tmp_path / "fsl" / "bin" / "fast", _FAST, monkeypatch)
    monkeypatch.setenv("FSLDIR", str(tmp_path / "fsl"))
    monkeypatch.setenv("FSLOUTPUTTYPE", "NIFTI")
    for tool in TISSUE_TOOLS.values():
        install_tool(tool)
    (tmp_path / "scratch").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "scratch"))
    monkeypatch.setattr(tempfile, "tempdir", None)
    yield
    assert not read_tree(tmp_path / "scratch")


def compute_dice(session, reference):
    """Dice of GM, WM and CSF, which the simulator numbers 2, 3 and 1."""
    labels = resample_volume(session.tissue_labels, reference.grid).data
    pairs = ((labels == label, reference.data == value) for label, value in ((GM, 2), (WM, 3), (CSF, 1)))
    return np.array([2 * (actual & expected).sum() / (actual.sum() + expected.sum()) for actual, expected in pairs])


@pytest.mark.parametrize("tool", TISSUE_TOOLS)
def test_biased_t1_on_its_own_grid_gives_the_true_classes_outside_the_tumor(tool):
    session = simulate_session()
    t1 = resample_volume(session.secondary_images["t1"], session.image.grid.reorient(np.diag([1, -1, -1])))
    biased = t1.with_data(t1.data * np.exp(t1.grid.get_points()[1] / 250).astype("f4"))
    biased.data[tuple(np.array(biased.grid.shape) // 2)] = 1e6
    result = segment_tissue(replace(session, tissue_labels=None, secondary_images={"t1": biased}), tool)
    assert compute_dice(result, session.tissue_labels).min() > 0.9
    assert np.array_equal(
        resample_volume(result.tissue_labels, session.image.grid).data > 0,
        session.brain_mask.data & ~session.tumor_mask.data,
    )
    assert result.tissue_labels.data.dtype == np.int32
    assert result.tissue_names == {GM: "GM", WM: "WM", CSF: "CSF"}
    assert result.sources["labels"].lower().startswith(tool)
    assert result.sources["labels"].endswith("on T1")


def test_z_scored_flair_uses_the_flair_class_order():
    session = simulate_session()
    values = session.image.data[session.brain_mask.data]
    z_scores = session.image.with_data((session.image.data - values.mean()) / values.std() * session.brain_mask.data)
    result = segment_tissue(replace(session, image=z_scores, secondary_images={}), "fast")
    swapped_labels = result.tissue_labels.with_data(np.array([0, WM, GM, CSF], np.int32)[result.tissue_labels.data])
    dice, swapped_dice = (
        compute_dice(result, session.tissue_labels),
        compute_dice(replace(result, tissue_labels=swapped_labels), session.tissue_labels),
    )
    assert (dice[:2] > swapped_dice[:2] + 0.15).all()
    assert dice[2] > 0.8
    assert result.sources["labels"].endswith("on FLAIR")


def test_atropos_is_reproducible_on_any_thread_count():
    session, labels = replace(simulate_session(), secondary_images={}), []
    for thread_count in (1, 2):
        with limit_threads(thread_count):
            labels.append(segment_tissue(session, "atropos").tissue_labels.data)
    assert np.array_equal(*labels)


def test_real_t1_and_flair_agree_with_each_other_and_with_the_icbm_maps(shared_directory):
    directory = shared_directory / "data" / "longitudinal" / "patient01"
    session = read_session({"flair": directory / "study1_FLAIR.nii.gz", "t1": directory / "study1_T1W.nii.gz"})
    session = normalize_session(coregister_contrasts(session))
    to_template, label_maps = np.linalg.inv(session.template_affine), []
    gray, white = (
        resample_volume(tissue_map, session.image.grid, to_template).data
        for tissue_map in (icbm.load_gray_matter(), icbm.load_white_matter())
    )
    for contrasts in (session.secondary_images, {}):
        labels = resample_volume(
            segment_tissue(replace(session, secondary_images=contrasts), "atropos").tissue_labels, session.image.grid
        ).data
        for label, probabilities in ((GM, gray), (WM, white), (CSF, 1 - gray - white)):
            assert max((GM, WM, CSF), key=lambda candidate: probabilities[labels == candidate].mean()) == label
        label_maps.append(labels)
    for label in (GM, WM, CSF):
        assert np.bincount(label_maps[1][label_maps[0] == label]).argmax() == label


def test_constant_image_unknown_method_and_missing_tool_are_rejected(monkeypatch):
    session = replace(simulate_session(), secondary_images={})
    with pytest.raises(ImplausibleError, match="subject 0: the brain has a constant intensity"):
        segment_tissue(replace(session, image=session.image.with_data(np.float32(session.brain_mask.data))), "atropos")
    with pytest.raises(InputError, match="'spm' is unknown: choose among builtin, atropos, fast, none"):
        Options(tissue="spm")
    monkeypatch.delenv("FSLDIR")
    with pytest.raises(InputError, match="FSL FAST: is not installed"):
        segment_tissue(session, "fast")
