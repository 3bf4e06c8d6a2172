"""regpipe as users install it, outside the checkout."""

import json
import site
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import phantom
import pytest
from pipeline_runs import create_runner, find_nextflow
from requirements import ROOT

from regpipe import __version__
from regpipe.core.environments.environment import ENVIRONMENTS
from regpipe.data.methods import METHODS
from regpipe.io.checkpoint import read_checkpoint

MARKED_VERSION = f"{__version__}+installed"


def build_wheel(directory):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", directory], cwd=ROOT, check=True)
    return next(directory.glob("*.whl"))


def create_git_repository(directory):
    """The URL of a repository of every file that git does not ignore here, including uncommitted ones."""
    git = ["git", f"--git-dir={directory}/regpipe.git", "-c", "user.name=test", "-c", "user.email=test@localhost"]
    subprocess.run([*git, "init", "--quiet", "--bare"], check=True)
    for command in (["add", "--all"], ["commit", "--quiet", "--no-gpg-sign", "--message=All"]):
        subprocess.run([*git, f"--work-tree={ROOT}", *command], cwd=ROOT, check=True)
    return f"git+{directory.as_uri()}/regpipe.git"


def get_site_packages(environment):
    return Path(sysconfig.get_path("purelib", "venv", {"base": environment}))


@pytest.fixture(scope="module", params=[build_wheel, create_git_repository])
def environment(request, tmp_path_factory):
    """A new environment with a regpipe whose version is marked, so that results show which copy made them."""
    directory = tmp_path_factory.mktemp("environment")
    venv.create(directory, symlinks=True, with_pip=True)
    # This shares the dependencies but not the editable install, as .pth files are not processed recursively.
    (get_site_packages(directory) / "dependencies.pth").write_text("\n".join(site.getsitepackages()))
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--ignore-installed"]
    subprocess.run([directory / "bin/pip", "install", *offline, request.param(directory)], cwd=directory, check=True)
    for name in ("core/version.py", "pipeline/nextflow/nextflow.config"):
        path = get_site_packages(directory) / "regpipe" / name
        path.write_text(path.read_text().replace(__version__, MARKED_VERSION))
    return directory


@pytest.fixture
def register_arguments(tmp_path):
    return phantom.save_scans(phantom.simulate_series(2), tmp_path)


def test_the_license_and_the_notices_are_installed(environment):
    licenses = get_site_packages(environment).glob("regpipe-*.dist-info/licenses/*")
    assert {path.name for path in licenses} == {"LICENSE", "THIRD_PARTY_NOTICES.md"}


def test_the_tools_lock_files_are_installed(environment):
    assert {path.stem for path in get_site_packages(environment).glob("regpipe/**/*.lock")} == ENVIRONMENTS.keys()


def test_register_finds_the_shipped_weights_and_writes_its_page(environment, register_arguments, tmp_path):
    command = [environment / "bin/regpipe", "register", *register_arguments, "--method", "groupnet", "--out", "result"]
    subprocess.run(command, cwd=tmp_path, check=True)
    metadata = json.loads((tmp_path / "result/result.json").read_text())
    assert metadata["regpipe"] == MARKED_VERSION
    assert metadata["weights"] == read_checkpoint(METHODS["groupnet"].shipped_weights_path).checksum
    assert "not a medical device" in (tmp_path / "result/report.html").read_text()


def test_run_starts_the_pipeline_that_was_installed(request, environment, register_arguments, tmp_path):
    """pip builds the same wheel from a URL, so stubs suffice there. PLAN has no stub, and rejects another version."""
    stub_options = ["-stub"] if request.node.callspec.params["environment"] is create_git_repository else []
    rows = [f"p,{n},{100 * n},t{n}_image.nii.gz,t{n}_brain.nii.gz,t{n}_tumor.nii.gz" for n in (0, 1)]
    (tmp_path / "scans.csv").write_text("\n".join(["subject,session,date,flair,brain_mask,tumor_mask", *rows]))
    run_pipeline = create_runner([environment / "bin/regpipe", "run"], [find_nextflow()])
    run = run_pipeline(tmp_path, *stub_options, "--input", "scans.csv", "--group_size", "2", "--tissue", "none")
    assert run.status == 0
    assert f"{get_site_packages(environment)}/regpipe/pipeline/nextflow/main.nf" in run.output
    assert MARKED_VERSION in (run.outdir / "dataset_description.json").read_text()
    metadata = (run.outdir / "sub-p/groups/p+0+1/solver/result.json").read_text()
    assert stub_options or json.loads(metadata)["regpipe"] == MARKED_VERSION
    assert (run.outdir / "report.html").exists()
