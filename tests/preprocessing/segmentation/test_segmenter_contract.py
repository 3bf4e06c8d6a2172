"""A segmenter's inputs and the postprocessing of its labels, tested with fake tools."""

import json
import tempfile
from dataclasses import replace

import nibabel as nib
import numpy as np
import pytest
from phantom import build_rigid_affine
from preprocessing.segmentation.fakes import read_tree, write_nnunet_model, write_program, write_published_models

from regpipe.core.affine import apply_affine
from regpipe.core.grid import Grid
from regpipe.core.threads import limit_threads
from regpipe.core.volume import Volume
from regpipe.data.session import Session
from regpipe.errors import ImplausibleError, InputError, ToolError
from regpipe.preprocessing.segmentation import masks, work_directory
from regpipe.preprocessing.segmentation.segmenters import load_segmenter

# Its labels are the last input's intensities // 100, written without the header's geometry.
_FAKE_TOOL = """
import json, os, shutil, sys
import nibabel as nib, numpy as np
inputs = [path for path in sys.argv[1:] if os.path.isfile(path)]
for path in inputs:
    shutil.copy(path, {call_log!r})
json.dump([sys.argv, dict(os.environ)], open({call_log!r} + "/call.json", "w"))
labels = (nib.load(inputs[-1]).get_fdata() // 100).astype("u1")
{code}
nib.save(nib.Nifti1Image(labels, None), "labels.nii.gz")
"""


def build_oblique_grid(shape, axes):
    affine = build_rigid_affine((11, -8, 14)) @ nib.affines.from_matvec(np.array(axes, float))
    affine[:3, 3] = -affine[:3, :3] @ (np.array(shape) - 1) / 2
    return Grid(shape, affine)


# Coronal slices from posterior to anterior, with some shear.
GRID = build_oblique_grid((41, 53, 47), [[0, 0.02, 4], [5, 0, 0], [0, -3.5, 0]])


def build_ball(radius, center=(0, 0, 0), grid=GRID):
    return radius > np.linalg.norm(grid.get_points().T - center, axis=-1).T


BRAIN, HEAD = build_ball(66, (5, 0, 3)), build_ball(88)
TUMOR, CORE = build_ball(25, (30, 10, -5)), build_ball(15, (30, 10, -5))


def build_session(labels, **fields):
    return Session("p1/flair.nii.gz", Volume(((50 + 100 * labels) * HEAD).astype("f4"), GRID), **fields)


def build_multicontrast_session(labels):
    """Each contrast is a ramp along one axis, on a grid of its own."""
    grid = build_oblique_grid((60, 64, 56), np.diag([3.0, -3.0, 3.0]))
    ramps = (Volume((500 + coordinates).astype("f4"), grid) for coordinates in grid.get_points())
    return build_session(
        labels, brain_mask=Volume(BRAIN, GRID), secondary_images=dict(zip(("t1", "t1ce", "t2"), ramps, strict=True))
    )


@pytest.fixture
def call_log(tmp_path):
    (tmp_path / "call_log").mkdir()
    return tmp_path / "call_log"


@pytest.fixture
def segmenter_factory(tmp_path, call_log, monkeypatch):
    """Builds a segmenter whose tool runs `code` on its labels. Teardown checks for leftover files and model changes."""
    models, temporary_directory = write_published_models(tmp_path / "models"), tmp_path / "temporary_directory"
    write_nnunet_model(models / "nnunet", ["T1Gd", "FLAIR"], {"edema": 1, "cavity": 2})
    before = read_tree(models)
    temporary_directory.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary_directory))
    monkeypatch.setattr(work_directory, "DRIVER_DIRECTORY", tmp_path / "bin")

    def build_segmenter(name, code=""):
        program = tmp_path / "bin" / ("hd_glio_predict" if name == "hd-glio" else "nnunet_v2.py")
        write_program(program, _FAKE_TOOL.format(call_log=str(call_log), code=code), monkeypatch)
        return load_segmenter(name, models / name)

    yield build_segmenter
    assert not read_tree(temporary_directory)
    assert read_tree(models) == before


def test_mask_has_the_input_geometry_regardless_of_the_output_header(segmenter_factory, call_log):
    session = segmenter_factory("hd-bet").segment(build_session(BRAIN), "cpu")
    assert session.brain_mask.grid is GRID
    assert session.brain_mask.data.dtype == bool
    assert np.array_equal(session.brain_mask.data, BRAIN)
    tool_input = nib.load(call_log / "flair.nii.gz")
    assert nib.aff2axcodes(tool_input.affine) == ("L", "A", "S")
    assert tool_input.header["qform_code"], "ITK rejects a sheared header"
    assert np.allclose(np.sort(tool_input.get_fdata(), None), np.sort(session.image.data, None), atol=0.01)


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("labels[:] = 0", "has an implausible volume, 0 ml"),
        ("labels[:] = 0; labels[20, 20, 10:20] = 1", r"has an implausible volume, 0\.7 ml"),
        ("labels = (nib.load(inputs[0]).get_fdata() > 1).astype('u1')", r"has an implausible volume, 2,8\d\d ml"),
        ("labels[24] = 0", "has several large connected components"),
        ("labels[:] = 0; labels[:10] = 1", "extends far outside the head"),
    ],
)
def test_implausible_brain_mask_is_rejected_with_the_session_name(segmenter_factory, code, cause):
    with pytest.raises(ImplausibleError, match=f"p1/flair.nii.gz: HD-BET's brain mask {cause}"):
        segmenter_factory("hd-bet", code).segment(build_session(BRAIN), "cpu")


def test_supplied_masks_are_kept_and_the_brain_includes_the_tumor(segmenter_factory, call_log):
    protruding = Volume(build_ball(15, (-62, 0, 0)), GRID)
    supplied = replace(build_multicontrast_session(TUMOR), tumor_mask=protruding, sources={"tumor": "supplied"})
    assert all(segmenter_factory(name).segment(supplied, "cpu") is supplied for name in ("hd-bet", "hd-glio", "nnunet"))
    assert not read_tree(call_log)
    session = segmenter_factory("hd-bet").segment(
        build_session(BRAIN, tumor_mask=protruding, sources=supplied.sources), "cpu"
    )
    assert np.array_equal(session.brain_mask.data, BRAIN | protruding.data)
    assert set(session.sources) == {"brain", "tumor"}


def test_hd_glio_receives_four_skull_stripped_contrasts_on_one_grid(segmenter_factory, call_log):
    segmenter_factory("hd-glio").segment(build_multicontrast_session(TUMOR), "cpu")
    arguments, _ = json.loads((call_log / "call.json").read_text())
    for axis, option in enumerate(("-t1", "-t1c", "-t2")):
        image = nib.load(call_log / arguments[arguments.index(option) + 1].split("/")[-1])
        values = image.get_fdata()
        points = apply_affine(image.affine, np.nonzero(values))
        assert nib.aff2axcodes(image.affine) == ("L", "A", "S")
        assert np.count_nonzero(values) == BRAIN.sum()
        assert np.allclose(values[values != 0], 500 + points[axis], atol=0.5)  # the shear moves voxels by 0.3 mm


@pytest.mark.parametrize("rim_label", [1, 2])
def test_hollow_tumor_of_either_label_is_filled(segmenter_factory, rim_label):
    session = segmenter_factory("hd-glio").segment(build_multicontrast_session(rim_label * (TUMOR & ~CORE)), "cpu")
    assert np.array_equal(session.tumor_mask.data, TUMOR)


def test_tumor_segmenter_does_not_keep_its_provisional_brain_mask(segmenter_factory, call_log, monkeypatch):
    monkeypatch.setattr(masks, "extract_brain", lambda *_: (Volume(BRAIN, GRID), None))
    session = segmenter_factory("nnunet").segment(replace(build_multicontrast_session(TUMOR), brain_mask=None), "cpu")
    assert session.masks.keys() == session.sources.keys() == {"tumor"}
    assert np.array_equal(session.tumor_mask.data, TUMOR)
    assert np.count_nonzero(nib.load(call_log / "flair.nii.gz").dataobj) == BRAIN.sum()


def test_cavity_inside_a_tumor_is_excluded(segmenter_factory):
    session = segmenter_factory("nnunet").segment(
        build_multicontrast_session(1 * TUMOR + CORE + 2 * build_ball(12, (-30, 0, 0))), "cpu"
    )
    assert np.array_equal(session.tumor_mask.data, TUMOR & ~CORE)


def test_empty_tumor_mask_is_accepted_and_one_that_fills_the_brain_is_rejected(segmenter_factory):
    assert (
        segmenter_factory("hd-glio").segment(build_multicontrast_session(0 * TUMOR), "cpu").tumor_mask.nonzero_ml == 0
    )
    with pytest.raises(ImplausibleError, match=r"p1/flair\.nii\.gz: HD-GLIO's tumor mask fills 100%"):
        segmenter_factory("hd-glio", "labels[:] = 1").segment(build_multicontrast_session(TUMOR), "cpu")


def test_missing_or_partial_contrast_is_named(segmenter_factory):
    session = build_multicontrast_session(TUMOR)
    with pytest.raises(InputError, match=r"p1/flair\.nii\.gz: has no tumor mask, as HD-GLIO needs t1ce, t2 too"):
        segmenter_factory("hd-glio").segment(
            replace(session, secondary_images={"t1": session.secondary_images["t1"]}), "cpu"
        )
    slab = session.secondary_images["t1ce"].crop(np.s_[25:35, 0:64, 0:56])
    with pytest.raises(ImplausibleError, match=r"t1ce covers only 3\d% of the brain"):
        segmenter_factory("nnunet").segment(replace(session, secondary_images={"t1ce": slab}), "cpu")


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("print('error in the case'); sys.exit()", "wrote no result:\nerror in the case"),
        ("labels = labels[1:]", "its result has shape"),
        ("shutil.rmtree(os.path.expanduser('~/hd_glio_params')); sys.exit('erased')", "status 1:\nerased"),
    ],
)
def test_tool_failure_is_reported_and_leaves_the_weights_intact(segmenter_factory, code, message):
    with pytest.raises(ToolError, match=f"HD-GLIO: .*{message}"):
        segmenter_factory("hd-glio", code).segment(build_multicontrast_session(TUMOR), "cpu")


@pytest.mark.parametrize(
    ("name", "code"),
    [
        ("nnunet", "raise RuntimeError('Background workers died. Look for the error message further up!')"),
        # Waits for the worker as nnU-Net v1 does, but with a timeout.
        (
            "hd-glio",
            "import multiprocessing as m; queue = m.Queue(); "
            "m.Process(target=lambda: os.kill(os.getpid(), 9)).start(); queue.get(timeout=20)",
        ),
    ],
)
def test_killed_worker_raises_memory_error_and_a_retry_succeeds(segmenter_factory, name, code):
    with pytest.raises(MemoryError):
        segmenter_factory(name, code).segment(build_multicontrast_session(TUMOR), "cpu")
    assert np.array_equal(
        segmenter_factory(name).segment(build_multicontrast_session(TUMOR), "cpu").tumor_mask.data, TUMOR
    )


@pytest.mark.parametrize(("device", "gpus"), [("cpu", ""), ("auto", "3")])
def test_hd_glio_receives_the_thread_limit_and_the_visible_gpus(segmenter_factory, call_log, monkeypatch, device, gpus):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3")
    with limit_threads(3):
        segmenter_factory("hd-glio").segment(build_multicontrast_session(TUMOR), device)
    _, environment = json.loads((call_log / "call.json").read_text())
    assert environment["CUDA_VISIBLE_DEVICES"] == gpus
    assert environment["OMP_NUM_THREADS"] == environment["ITK_GLOBAL_DEFAULT_NUMBER_OF_THREADS"] == "3"
    assert environment["OPENBLAS_NUM_THREADS"] == "1"


def test_missing_gpu_or_tool_is_rejected(segmenter_factory, monkeypatch, tmp_path):
    monkeypatch.setenv("REGPIPE_TOOLS_DIR", str(tmp_path))
    segmenter, session = segmenter_factory("hd-glio"), build_multicontrast_session(TUMOR)
    monkeypatch.setattr("regpipe.core.kernels.backend.is_gpu_visible", lambda: False)
    with pytest.raises(InputError, match="no usable GPU"):
        segmenter.segment(session, "cuda")
    with pytest.raises(InputError, match="device 'mps' is unknown"):
        segmenter.segment(session, "mps")
    monkeypatch.setenv("PATH", "")
    with pytest.raises(InputError, match=r"HD-GLIO: is not installed; run: regpipe install-tools hd-glio"):
        segmenter.segment(session, "cpu")
