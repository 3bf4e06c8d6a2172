"""Creating a tool environment with uv."""

import fcntl
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from uv import find_uv_bin

from regpipe.core.environments.environment import ToolEnvironment, get_tools_directory
from regpipe.errors import ToolError

_PRINT_VERSION = "import sys; print(*sys.version_info[:2], sep='.')"


def install_environment(environment: ToolEnvironment) -> bool:
    """Install `environment`, and return False if it was installed already. Concurrent calls wait for each other.

    It is built at its final path, since scripts and conda prefixes are not relocatable. The marker file makes the
    installation atomic: without it the directory is never used, and the next call replaces it.
    """
    if environment.is_installed:  # a shared directory may be read-only
        return False
    get_tools_directory().mkdir(parents=True, exist_ok=True)
    with (get_tools_directory() / f".{environment.name}.lock").open("w") as lock_file:
        fcntl.flock(lock_file, fcntl.LOCK_EX)
        if environment.is_installed:
            return False
        shutil.rmtree(environment.directory, ignore_errors=True)
        environment.directory.mkdir()
        try:
            for command in _list_install_commands(environment):
                # The child inherits the lock, so it stays held if only this process is killed.
                process = subprocess.run(
                    command, cwd=environment.directory, stdin=subprocess.DEVNULL, pass_fds=[lock_file.fileno()]
                )
                if process.returncode:
                    raise ToolError(
                        f"{environment.name}: installation failed: {Path(command[0]).name} {command[1]} exited with "
                        f"status {process.returncode}. It requires a package index, and Python "
                        f"{' or '.join(environment.python_versions)} (on PATH, in pyenv, or from micromamba or uv)"
                    )
            environment.marker_path.touch()
        except BaseException:
            shutil.rmtree(environment.directory, ignore_errors=True)
            raise
    return True


def _list_install_commands(environment: ToolEnvironment) -> Iterator[list[str | Path]]:
    """If no suitable Python is installed, micromamba provides one, or else uv downloads it."""
    uv, preferred_version = find_uv_bin(), environment.python_versions[0]
    python: str | Path | None = find_python(environment.python_versions)
    if not python and (micromamba := shutil.which("micromamba")):
        prefix, channels = environment.directory / "python", ["--override-channels", "--channel", "conda-forge"]
        yield [micromamba, "create", "--yes", "--quiet", "--prefix", prefix, *channels, f"python={preferred_version}"]
        python = prefix / "bin" / "python"
    yield [uv, "venv", "--quiet", "--no-project", "--python", python or preferred_version, environment.venv_directory]
    yield [uv, "pip", "sync", "--quiet", "--compile-bytecode", "-p", environment.python_path, environment.lock_path]


def find_python(versions: Sequence[str]) -> str | None:
    """An interpreter of the first of `versions` (major.minor) that is the running one, on PATH or in pyenv.

    uv's own search aborts at the shim of an inactive pyenv version, and does not look inside pyenv.
    """
    pyenv_root = Path(os.environ.get("PYENV_ROOT") or "~/.pyenv").expanduser()
    for version in versions:
        pyenv_paths = sorted(map(str, pyenv_root.glob(f"versions/{version}.*/bin/python")))
        for path in filter(None, [sys.executable, *pyenv_paths, shutil.which(f"python{version}")]):
            # Outside the working directory, whose .python-version decides what a shim runs.
            probe = subprocess.run([path, "-I", "-c", _PRINT_VERSION], cwd="/", capture_output=True, text=True)
            if probe.stdout.strip() == version:
                return path
    return None
