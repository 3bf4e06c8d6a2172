"""External tools: finding them, and running them within the thread limit."""

import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import distributions
from importlib.util import find_spec
from pathlib import Path

from regpipe.core.environments.environment import ENVIRONMENTS, ToolEnvironment
from regpipe.core.threads import get_thread_count
from regpipe.errors import OUT_OF_MEMORY_MESSAGES, InputError, ToolError

_THREAD_VARIABLES = ("ITK_GLOBAL_DEFAULT_NUMBER_OF_THREADS", "OMP_NUM_THREADS", "MKL_NUM_THREADS")
_OUT_OF_MEMORY_MESSAGES = (*OUT_OF_MEMORY_MESSAGES, "Background workers died")
_ERROR_LINE_COUNT = 15


@dataclass(frozen=True)
class Tool:
    """An external tool, which consists of Python `modules` and `programs`. `install` is the command that provides it.

    It is taken from regpipe's own environment or PATH if it is there, and otherwise from its separate `environment`.
    """

    name: str
    install_command: str
    modules: Sequence[str] = ()
    programs: Sequence[str] = ()
    environment: ToolEnvironment | None = None

    @property
    def is_installed(self) -> bool:
        return self._is_available_directly() or bool(self.environment and self.environment.is_installed)

    def get_python_command(self) -> list[str]:
        """The interpreter that imports `modules`. The script is given by its path, and must not import regpipe."""
        environment = self._get_separate_environment()
        # -I ignores PYTHONPATH and the user's site-packages. Both flags keep the script's directory off sys.path.
        return [str(environment.python_path), "-I"] if environment else [sys.executable, "-P"]

    def get_program_path(self, program: str) -> str:
        """The path or name by which `run_tool` starts one of `programs`."""
        environment = self._get_separate_environment()
        return str(environment.python_path.with_name(program)) if environment else program

    def get_version(self, distribution: str) -> str:
        """The version of the Python `distribution` that `get_python_command` imports."""
        environment = self._get_separate_environment()
        paths = environment.venv_directory.glob("lib/python*/site-packages") if environment else sys.path
        return next(iter(distributions(name=distribution, path=list(map(str, paths))))).version

    def _is_available_directly(self) -> bool:
        programs = (shutil.which(program, path=_get_search_path()) for program in self.programs)
        return all(map(find_spec, self.modules)) and all(programs)

    def _get_separate_environment(self) -> ToolEnvironment | None:
        require_tools([self])
        return None if self._is_available_directly() else self.environment


def define_isolated_tool(
    name: str, environment_name: str, modules: Sequence[str] = (), programs: Sequence[str] = ()
) -> Tool:
    """A tool that `regpipe install-tools` provides."""
    return Tool(name, f"regpipe install-tools {environment_name}", modules, programs, ENVIRONMENTS[environment_name])


ANTS = define_isolated_tool("ANTs", "ants", modules=["ants"])


def require_tools(tools: Iterable[Tool]) -> None:
    """Raise one InputError that names every missing tool and its install command."""
    missing = {tool.name: tool.install_command for tool in tools if not tool.is_installed}
    if missing:
        raise InputError("\n".join(f"{name}: is not installed; run: {install}" for name, install in missing.items()))


def run_tool(
    name: str,
    command: Sequence[object],
    work_directory: Path,
    *,
    timeout: float | None = None,
    environment: Mapping[str, str] | None = None,
) -> str:
    """Run `command` in `work_directory`, which is also its TMPDIR. Returns its stdout and stderr, interleaved.

    Raises:
        MemoryError: If it ran out of memory, on a GPU too, so that Nextflow retries the task with more.
        ToolError: If it failed otherwise, or took more than `timeout` seconds.
    """
    variables = dict.fromkeys(_THREAD_VARIABLES, str(get_thread_count()))
    variables |= {"PATH": _get_search_path(), "TMPDIR": str(work_directory), **(environment or {})}
    try:
        process = subprocess.run(
            list(map(str, command)),
            cwd=work_directory,
            env=os.environ | variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            timeout=timeout,
        )
    except subprocess.TimeoutExpired:
        raise ToolError(f"{name}: did not finish in {timeout:,.0f} s") from None
    if not process.returncode:
        return process.stdout
    last_lines = "\n".join(process.stdout.strip().splitlines()[-_ERROR_LINE_COUNT:])
    if process.returncode == -signal.SIGKILL or any(message in last_lines for message in _OUT_OF_MEMORY_MESSAGES):
        raise MemoryError(f"{name}: ran out of memory")
    raise ToolError(f"{name}: failed with status {process.returncode}:\n{last_lines}")


def _get_search_path() -> str:
    """PATH and this interpreter's directory, which has pip's scripts even if the environment is not activated."""
    return os.pathsep.join([*os.get_exec_path(), str(Path(sys.executable).parent)])
