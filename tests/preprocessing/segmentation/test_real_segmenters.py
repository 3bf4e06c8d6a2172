"""The real HD-BET, nnU-Net and HD-GLIO on tiny models, as on a compute node: no home, no network, nothing writable."""

import hashlib
import json
import os
import pickle
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from preprocessing.segmentation import tiny_models
from preprocessing.segmentation.fakes import FileCreator, read_tree
from preprocessing.segmentation.local_server import run_server
from requirements import report_unavailable

from regpipe.core.resampling import resample_volume
from regpipe.errors import ToolError
from regpipe.preprocessing.segmentation.segmenters import HdBet, HdGlio, NnUNet

_TASK = """
import pickle, sys
from pathlib import Path
from regpipe.preprocessing.segmentation.segmenters import load_segmenter
from regpipe.core.threads import limit_threads
file, name, directory = sys.argv[1:]
with limit_threads(1):
    session = load_segmenter(name, Path(directory)).segment(pickle.loads(Path(file).read_bytes()), "auto")
assert "torch" not in sys.modules
Path(file).write_bytes(pickle.dumps(session))
"""
# In nnU-Net v2's process: a host with 64 cores, and a log of the threads and workers that it then uses.
_PROBE = """
import atexit, json, os, sys
if any(path.endswith("nnunet_v2.py") for path in sys.orig_argv):  # not in multiprocessing's resource tracker
    import multiprocessing.process, threadpoolctl, torch, SimpleITK
    os.cpu_count, usage = lambda: 64, {"torch": [], "workers": []}
    torch.nn.modules.module.register_module_forward_hook(lambda *_: usage["torch"].append(torch.get_num_threads()))
    multiprocessing.process.BaseProcess.start = lambda worker: usage["workers"].append(worker.name)

    @atexit.register
    def write_usage():
        usage["pools"] = [pool["num_threads"] for pool in threadpoolctl.threadpool_info()]
        usage["itk"] = [SimpleITK.ProcessObject.GetGlobalDefaultNumberOfThreads()]
        usage["hd-bet"] = "HD_BET.hd_bet_prediction" in sys.modules
        json.dump(usage, open(os.path.dirname(__file__) + "/usage.json", "w"))
"""


@pytest.fixture(scope="module")
def reference():
    """A held-out subject, stored sagittally, with slices so thick that nnU-Net resamples that axis separately."""
    session = tiny_models.simulate_session()
    grid = session.image.grid.with_spacing((5, 1.5, 1.5)).reorient(np.diag([1, -1, -1]))
    names = ("image", "brain_mask", "tumor_mask")
    return replace(session, **{name: resample_volume(getattr(session, name), grid) for name in names})


@pytest.fixture
def isolated_runner(tmp_path, monkeypatch):
    def run_task(name, directory, session):
        node_directory = tmp_path / "node"
        (node_directory / "tmp").mkdir(parents=True)
        (node_directory / "sitecustomize.py").write_text(_PROBE)
        (node_directory / "session").write_bytes(pickle.dumps(session))
        before = read_tree(directory)
        for path in (directory, *directory.rglob("*")):
            path.chmod(0o555)
        with run_server() as proxy:
            settings = {"HOME": node_directory / "session" / "home", "TMPDIR": node_directory / "tmp", "no_proxy": ""}
            for variable, value in (settings | {"http_proxy": proxy.url, "https_proxy": proxy.url}).items():
                monkeypatch.setenv(variable, str(value))
            monkeypatch.setenv("PYTHONPATH", str(node_directory), prepend=os.pathsep)
            command = [sys.executable, "-c", _TASK, node_directory / "session", name, directory.relative_to(tmp_path)]
            subprocess.run(command, check=True, cwd=tmp_path)
        assert not proxy.requests
        assert read_tree(directory) == before
        assert not read_tree(node_directory / "tmp")
        if name != "hd-glio":
            usage = json.loads((node_directory / "usage.json").read_text())
            assert set(usage["torch"]) == set(usage["pools"]) == set(usage["itk"]) == {1}
            assert not usage["workers"]
            assert usage["hd-bet"] == (name == "hd-bet")
        return pickle.loads((node_directory / "session").read_bytes())

    return run_task


def require_segmenter(segmenter_type):
    if not segmenter_type.tool.is_installed:
        report_unavailable(f"{segmenter_type.tool.name} is not installed")


def compute_dice(mask, expected):
    assert mask.grid.matches(expected.grid)
    return 2 * (mask.data & expected.data).sum() / (mask.data.sum() + expected.data.sum())


def compute_checksum(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()[:12]


def test_hd_bet_segments_the_brain(tmp_path, isolated_runner, reference):
    require_segmenter(HdBet)
    directory = tiny_models.train_hd_bet(tmp_path / "the lab's models")
    session = isolated_runner("hd-bet", directory, tiny_models.remove_masks(reference))
    assert compute_dice(session.brain_mask, reference.brain_mask) > 0.93
    assert session.sources["brain"].startswith("HD-BET 2.")
    assert session.sources["brain"].endswith(f"weights {compute_checksum(directory / 'fold_all/checkpoint_final.pth')}")


def test_nnunet_segments_the_tumor_from_flair(tmp_path, isolated_runner, reference):
    require_segmenter(NnUNet)
    directory = tiny_models.train_nnunet(tmp_path / "model")
    (directory / "fold_1").symlink_to("fold_0")
    session = isolated_runner("nnunet", directory, replace(reference, tumor_mask=None, secondary_images={}))
    assert compute_dice(session.tumor_mask, reference.tumor_mask) > 0.6
    assert session.sources["tumor"].startswith("nnU-Net 2.")


def test_hd_glio_segments_the_tumor_and_its_checkpoint_cannot_run_code(tmp_path, isolated_runner, reference):
    directory = tiny_models.train_hd_glio(tmp_path / "models")
    session = isolated_runner("hd-glio", directory, replace(reference, tumor_mask=None))
    assert compute_dice(session.tumor_mask, reference.tumor_mask) > 0.6
    checksum = compute_checksum(directory / "fold_0/model_final_checkpoint.model")
    assert session.sources["tumor"] == f"HD-GLIO 2.0, weights {checksum}"

    checkpoint, marker = directory / "fold_0/model_final_checkpoint.model", tmp_path / "marker"
    checkpoint.chmod(0o644)
    checkpoint.write_bytes(pickle.dumps(FileCreator(marker), protocol=2))
    with pytest.raises(ToolError, match=r"checkpoint\.model: .* run code"):
        HdGlio(directory).segment(replace(reference, tumor_mask=None), "cpu")
    assert not marker.exists()
