"""`regpipe install-tools` and the lookup of tools, with a small local wheel in place of a real tool."""

import os
import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest
from requirements import ROOT

from regpipe.cli.install_tools import install_tools
from regpipe.core.environments.environment import ENVIRONMENTS, ToolEnvironment, get_tools_directory
from regpipe.core.environments.install import find_python, install_environment
from regpipe.core.tools import define_isolated_tool, require_tools, run_tool
from regpipe.errors import InputError, ToolError

PYTHON_VERSION = "{}.{}".format(*sys.version_info)
WHEEL_FILES = {
    "example_tool.py": "def main(): print('from the wheel')",
    "example_tool-1.2.dist-info/METADATA": "Metadata-Version: 2.1\nName: example-tool\nVersion: 1.2\n",
    "example_tool-1.2.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    "example_tool-1.2.dist-info/entry_points.txt": "[console_scripts]\nexample-tool = example_tool:main\n",
    "example_tool-1.2.dist-info/RECORD": "",
}


@pytest.fixture
def environment(tmp_path, monkeypatch):
    wheel_path, lock_path = tmp_path / "example_tool-1.2-py3-none-any.whl", tmp_path / "example.lock"
    with zipfile.ZipFile(wheel_path, "w") as wheel:
        for name, text in WHEEL_FILES.items():
            wheel.writestr(name, text)
    lock_path.write_text(f"example-tool @ {wheel_path.as_uri()}\n")
    monkeypatch.setattr(ToolEnvironment, "lock_path", lock_path)
    monkeypatch.setitem(ENVIRONMENTS, "example", ToolEnvironment("example", (PYTHON_VERSION,)))
    monkeypatch.setenv("REGPIPE_TOOLS_DIR", str(tmp_path / "the lab's tools"))
    monkeypatch.setenv("UV_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("UV_OFFLINE", "1")
    return ENVIRONMENTS["example"]


@pytest.fixture
def tool(environment):
    return define_isolated_tool("Example", "example", modules=["example_tool"])


def write_script(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return path


def test_the_reported_command_installs_a_tool_that_sees_none_of_regpipes_packages(tool, tmp_path, monkeypatch):
    with pytest.raises(InputError, match=r"^Example: is not installed; run: regpipe install-tools example$"):
        require_tools([tool])
    install_tools(["example"])
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(ROOT), *sys.path]))
    code = "import importlib.util as u; print(*filter(u.find_spec, ['example_tool', 'regpipe', 'numpy']))"
    assert run_tool(tool.name, [*tool.get_python_command(), "-c", code], tmp_path) == "example_tool\n"
    assert tool.get_version("example-tool") == "1.2"


def test_a_tool_on_path_or_in_regpipes_environment_takes_precedence(environment, tool, tmp_path, monkeypatch):
    install_environment(environment)
    program = define_isolated_tool("Example", "example", programs=["example-tool"])
    assert run_tool("Example", [program.get_program_path("example-tool")], tmp_path) == "from the wheel\n"

    directory = write_script(tmp_path / "bin/example-tool", "echo from PATH").parent
    monkeypatch.setenv("PATH", str(directory), prepend=os.pathsep)
    assert run_tool("Example", [program.get_program_path("example-tool")], tmp_path) == "from PATH\n"

    (directory / "example_tool.py").touch()
    (directory / "example_tool-3.4.dist-info").mkdir()
    (directory / "example_tool-3.4.dist-info/METADATA").write_text("Name: example-tool\nVersion: 3.4\n")
    monkeypatch.syspath_prepend(directory)
    assert tool.get_python_command()[0] == sys.executable
    assert tool.get_version("example-tool") == "3.4"


def test_concurrent_calls_install_once(environment):
    with ThreadPoolExecutor(3) as pool:
        assert sorted(pool.map(install_environment, [environment] * 3)) == [False, False, True]
    subprocess.run([environment.python_path, "-I", "-c", "import example_tool"], check=True)


def test_a_failed_installation_leaves_no_environment(environment, tool, tmp_path):
    next(tmp_path.glob("*.whl")).unlink()
    with pytest.raises(ToolError, match="example: installation failed: uv pip exited with status"):
        install_environment(environment)
    assert not tool.is_installed
    assert not environment.directory.exists()


def test_an_interrupted_installation_is_not_used_and_is_replaced(environment, tool):
    write_script(environment.python_path, "exit 1")
    assert not tool.is_installed
    assert install_environment(environment)
    assert tool.get_version("example-tool") == "1.2"


def test_an_environment_from_another_lock_file_is_not_used(environment, tool):
    install_environment(environment)
    environment.lock_path.write_text("example-tool==1.3\n")
    assert not tool.is_installed


def test_python_is_found_in_pyenv_and_on_path_but_not_through_an_inactive_shim(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setenv("PYENV_ROOT", str(tmp_path / "pyenv"))
    write_script(tmp_path / "bin/python3.2", "exit 127")
    on_path = write_script(tmp_path / "bin/python3.1", "echo 3.1")
    assert find_python(["3.2"]) is None
    assert find_python(["3.2", "3.1"]) == str(on_path)
    in_pyenv = write_script(tmp_path / "pyenv/versions/3.2.6/bin/python", "echo 3.2")
    assert find_python(["3.2", "3.1"]) == str(in_pyenv)


def test_the_tools_directory_is_per_user_unless_overridden(tmp_path, monkeypatch):
    monkeypatch.delenv("REGPIPE_TOOLS_DIR")
    monkeypatch.delenv("XDG_DATA_HOME", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert get_tools_directory() == tmp_path / ".local/share/regpipe/tools"
    monkeypatch.setenv("REGPIPE_TOOLS_DIR", "tools")
    with pytest.raises(InputError, match="REGPIPE_TOOLS_DIR: 'tools' is not an absolute path"):
        get_tools_directory()


def test_an_unknown_name_is_rejected_before_any_installation(environment):
    with pytest.raises(InputError, match="tool 'antz' is unknown: choose among ants, hd-glio"):
        install_tools(["example", "antz"])
    assert not get_tools_directory().exists()
