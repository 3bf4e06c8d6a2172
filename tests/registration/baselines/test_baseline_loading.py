"""The options and requirements that are validated when a baseline is loaded."""

import subprocess
import sys

import pytest

from regpipe.data.methods import BASELINES, METHODS
from regpipe.data.options import Options
from regpipe.errors import InputError
from regpipe.registration.method import load_method


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("greedy", {"preset": "thesis"}, "has no preset 'thesis'"),
        ("ants", {"preset": "fast"}, "has no preset 'fast': choose among quick, tuned, thesis"),
        ("solver", {"preset": "quick"}, "'solver' takes none"),
        ("elastix", {"weights": ("net.safetensors",)}, "takes no weights"),
    ],
)
def test_invalid_options_are_rejected(name, options, message):
    with pytest.raises(InputError, match=message):
        load_method(Options(methods=(name,), **options))


@pytest.mark.parametrize("name", BASELINES)
def test_missing_tool_is_rejected_with_its_install_command(name, monkeypatch, tmp_path):
    monkeypatch.setenv("REGPIPE_TOOLS_DIR", str(tmp_path))
    monkeypatch.setenv("PATH", "")
    monkeypatch.setattr("regpipe.core.tools.find_spec", lambda module: None)
    with pytest.raises(InputError, match="is not installed") as raised:
        load_method(Options(methods=(name,)))
    assert METHODS[name].tool.install_command in str(raised.value)


def test_method_registry_does_not_import_numpy():
    code = "import sys, regpipe.data.methods; sys.exit('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
