"""The images, run read-only, offline, and as a user without a name or home directory."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import nibabel as nib
import numpy as np
import phantom
import pytest
from requirements import ROOT

from regpipe import __version__

pytestmark = pytest.mark.cluster

IMAGE_NAMES = os.environ.get("REGPIPE_IMAGES", "cpu ants niftyreg elastix").split()
TORCH_IMAGES = ("cpu", "cuda", "segmenters")
TRAINING_SCRIPT = (
    "import torch, torch.utils.tensorboard as board; layer = torch.nn.Conv3d(1, 1, 3);"
    "optimizer = torch.optim.Adam(layer.parameters()); layer(torch.ones(1, 1, 4, 4, 4)).sum().backward();"
    "optimizer.step(); board.SummaryWriter('curves').close();"
)
TOOL_COMMANDS = {
    "cpu": ["python3", "-c", TRAINING_SCRIPT + "assert not torch.version.cuda"],
    "cuda": ["python3", "-c", TRAINING_SCRIPT + "assert torch.version.cuda"],
    "segmenters": ["bash", "-c", "hd-bet --help && nnUNetv2_predict --help"],
    "hd-glio": ["bash", "-c", "/opt/tools/hd-glio-*/venv/bin/hd_glio_predict --help"],
    "ants": ["bash", "-c", "/opt/tools/ants-*/venv/bin/python -c 'import ants; ants.make_image((4, 4, 4))'"],
    "niftyreg": ["bash", "-c", "reg_f3d --version && reg_transform --version"],
    "elastix": ["python3", "-c", "import itk; itk.ParameterObject.New()"],
    "greedy": ["python3", "-c", "import picsl_greedy; picsl_greedy.Greedy3D()"],
    "fsl": ["bash", "-c", "command -v fast && python3 -c 'import fsl.wrappers'"],
}
KERNEL_SCRIPT = (
    "import numpy as np; from regpipe.core.kernels.cpu import sample_points;"
    "assert sample_points(np.ones((1, 3, 3, 3)), np.ones((3, 1))) == 1"
)


@pytest.fixture(scope="module")
def image_tags(images):
    names = sorted({"cpu", *IMAGE_NAMES})
    return dict(zip(names, images.build_for_podman(*names), strict=True))


@pytest.fixture
def run_in_image(images, image_tags, tmp_path):
    """Runs a command in `tmp_path` and returns its stdout and stderr."""
    tmp_path.chmod(0o777)

    def run_command(name, *command, cache=None, **variables):
        options = ["--read-only", "--network=none", "--user=54321:54321", "--passwd=false"]
        options += [f"--volume={tmp_path}:{tmp_path}", f"--workdir={tmp_path}"]
        for variable, value in {"HOME": "/dev/null/home", "OMP_NUM_THREADS": 1, **variables}.items():
            options.append(f"--env={variable}={value}")
        if cache:
            (tmp_path / cache).mkdir(exist_ok=True)
            (tmp_path / cache).chmod(0o777)
            options.append(f"--volume={tmp_path / cache}:/cache")
        podman = ["podman", "run", "--rm", *options, image_tags[name], *command]
        process = subprocess.run(podman, env=images.environment, capture_output=True, text=True, timeout=900)
        assert process.returncode == 0, process.stdout + process.stderr
        return process.stdout + process.stderr

    return run_command


def canonicalize_name(package):
    return re.sub(r"[-_.]+", "-", package).lower()


@pytest.mark.parametrize("name", IMAGE_NAMES)
def test_image_contains_regpipe_at_the_locked_versions(run_in_image, name):
    listing = "import importlib.metadata as m, json; print(json.dumps({d.name: d.version for d in m.distributions()}))"
    versions = json.loads(run_in_image(name, "python3", "-c", listing))
    installed = {canonicalize_name(package): version for package, version in versions.items()}
    assert installed.pop("regpipe") == __version__
    assert ("torch" in installed) == ("tensorboard" in installed) == (name in TORCH_IMAGES)

    from_conda = ["pip", "torch", "gmpy2", "optree", "pybind11", "pybind11-global"] if name == "cpu" else ["pip"]
    locked = {line.split()[0] for line in (ROOT / "requirements.lock").read_text().splitlines()}
    assert {f"{key}=={value}" for key, value in installed.items() if key not in from_conda} <= locked
    assert __version__ in run_in_image(name, "bash", "-c", "ps && regpipe --version")


@pytest.mark.parametrize("name", IMAGE_NAMES)
def test_image_imports_the_tasks(run_in_image, name):
    tasks = ", ".join(f"regpipe.pipeline.tasks.{task}" for task in ("preprocess", "register", "collect", "report"))
    run_in_image(name, "python3", "-c", f"import msgspec, pandas, regpipe.cli.tasks, {tasks}")


@pytest.mark.parametrize("name", IMAGE_NAMES)
def test_tool_starts_without_compiling_python(run_in_image, name):
    output = run_in_image(name, *TOOL_COMMANDS[name], PYTHONVERBOSE=1)
    assert not re.findall(r"^# code object from (/opt/\S+\.py)$", output, re.MULTILINE)


def test_registration_matches_the_hosts_and_compiles_its_kernels_once(run_in_image, tmp_path):
    command = ["register", *phantom.save_scans(phantom.simulate_series(2), tmp_path), "--threads", "1", "--out"]
    first = run_in_image("cpu", "regpipe", *command, "first", cache="cache", NUMBA_DEBUG_CACHE=1)
    assert "data saved" in first
    assert not re.search("warning|temporary", first, re.IGNORECASE)

    second = run_in_image("cpu", "regpipe", *command, "second", cache="cache", NUMBA_DEBUG_CACHE=1)
    assert "data loaded" in second
    assert "data saved" not in second

    subprocess.run([Path(sys.executable).with_name("regpipe"), *command, "host"], cwd=tmp_path, check=True)
    field = json.loads((tmp_path / "host/result.json").read_text())["scans"][0]["to_mean"]
    actual, expected = (nib.load(tmp_path / run / field).get_fdata() for run in ("second", "host"))
    assert np.abs(expected).max() > 1
    np.testing.assert_allclose(actual, expected, atol=1e-3)


@pytest.mark.skipif("ants" not in IMAGE_NAMES, reason="REGPIPE_IMAGES excludes ants")
def test_the_ants_image_runs_the_baseline_and_atropos(run_in_image, tmp_path):
    arguments = [*phantom.save_scans(phantom.simulate_series(2), tmp_path), "--method", "ants", "--tissue", "atropos"]
    run_in_image("ants", "regpipe", "register", *arguments, "--threads", "1", "--out", "result")
    metadata = json.loads((tmp_path / "result/result.json").read_text())
    assert metadata["tool"].startswith("ANTs 0.")
    assert "Atropos (antspyx 0." in json.dumps(metadata)


def test_matplotlib_lists_its_fonts_once(run_in_image):
    script = "import logging; logging.basicConfig(level='INFO'); import matplotlib.font_manager"
    assert "generated new fontManager" in run_in_image("cpu", "python3", "-c", script, cache="cache")
    assert not run_in_image("cpu", "python3", "-c", script, cache="cache")


def test_two_processors_that_compile_at_once_keep_their_own_kernels(run_in_image, tmp_path):
    processors = {"native": {}, "oldest": {"NUMBA_CPU_NAME": "generic"}}
    for cache, variables in processors.items():
        run_in_image("cpu", "python3", "-c", KERNEL_SCRIPT, cache=cache, **variables)
    # As if both found the cache empty, and one wrote after the other.
    shutil.copytree(tmp_path / "oldest", tmp_path / "native", dirs_exist_ok=True)

    loaded = set()
    for variables in processors.values():
        output = run_in_image("cpu", "python3", "-c", KERNEL_SCRIPT, cache="native", NUMBA_DEBUG_CACHE=1, **variables)
        assert "data saved" not in output
        loaded.update(re.findall("data loaded from (.*)", output))
    assert len(loaded) == 2


def test_kernels_work_without_a_writable_cache(run_in_image):
    assert "[cache]" not in run_in_image("cpu", "python3", "-c", KERNEL_SCRIPT, NUMBA_DEBUG_CACHE=1)


def test_a_file_is_replaced_only_by_the_complete_conversion_of_a_new_image(tmp_path):
    stubs = {"podman": "echo $IMAGE", "apptainer": "echo $IMAGE > image.sif; exit $STATUS"}
    for program, script in stubs.items():
        (tmp_path / program).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / program).chmod(0o755)
    sif_path = tmp_path / f"my images/regpipe-ants-{__version__}.sif"

    def convert_image(image, status):
        environment = {"PATH": f"{tmp_path}:{os.defpath}", "IMAGE": image, "STATUS": str(status)}
        command = [ROOT / "containers/build", "--engine", "podman", "--apptainer", sif_path.parent, "ants"]
        return subprocess.run(command, env=environment).returncode, sif_path.read_text().strip()

    assert convert_image("first", 0) == (0, "first")
    assert convert_image("first", 9) == (0, "first")
    assert convert_image("second", 9) == (9, "first")
    assert sorted(path.name for path in sif_path.parent.iterdir()) == [sif_path.name, f"{sif_path.name}.id"]
    assert convert_image("second", 0) == (0, "second")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["cpu", "antz"], "'antz' is neither"),
        (["--engine", "lxc"], "choose docker or podman"),
        (["--registry"], "needs a value"),
        (["fsl"], "needs FSL_CHANNEL"),
    ],
)
def test_build_rejects_invalid_arguments_before_building(arguments, message):
    process = subprocess.run([ROOT / "containers/build", *arguments], env={"PATH": os.defpath}, capture_output=True)
    assert process.returncode == 2
    assert message in process.stderr.decode()
