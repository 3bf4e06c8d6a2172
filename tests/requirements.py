"""The requirements of some tests beyond Python packages."""

import fcntl
import os
import shutil
import subprocess
from functools import cache
from pathlib import Path

import pytest

from regpipe.errors import ToolError

ROOT = Path(__file__).parents[1]


def report_unavailable(reason):
    """Skip, except in CI, where a test that cannot run is a failure."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def run_install_script(tool, *arguments):
    """Run scripts/TOOL/install under a lock, and return the directory of the tool's programs."""
    with (ROOT / "scripts" / tool / "install").open() as script:
        fcntl.flock(script, fcntl.LOCK_EX)
        return Path(subprocess.check_output([script.name, *arguments], text=True).strip())


def install_tool(tool):
    """Return `tool`, after installing its separate environment if that is needed."""
    if not tool.is_installed and tool.environment:
        from regpipe.core.environments.install import install_environment  # the GPU test machine has no uv

        try:
            install_environment(tool.environment)
        except ToolError as error:
            report_unavailable(str(error))
    if not tool.is_installed:
        report_unavailable(f"{tool.name} is not installed")
    return tool


@cache
def find_niftyreg_directory():
    """The directory of NiftyReg on PATH, or else of a copy installed on first use. None if that fails."""
    if program_path := shutil.which("reg_f3d"):
        return Path(program_path).parent
    try:
        return run_install_script("niftyreg")
    except subprocess.CalledProcessError:
        return None
