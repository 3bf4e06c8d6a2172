"""The disk cache of compiled kernels persists across upgrades, for example in a work directory."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import regpipe

# Two classes of points, one on each face of a cube that is dark below and bright above.
SCRIPT = """
import numpy as np
from regpipe.core.kernels.cpu.mutual_information import compute_mutual_information
points = np.array([[0, 1], [0, 0], [0, 0], [1, 1]])
print(compute_mutual_information(np.indices((2, 2, 2))[0], np.eye(3, 4), points, np.arange(2))[0])
"""


def test_changing_an_inlined_function_in_another_file_invalidates_the_cache(tmp_path):
    package = tmp_path / "regpipe"
    shutil.copytree(Path(regpipe.__file__).parent, package, ignore=shutil.ignore_patterns("__pycache__"))

    def run_script():
        environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
        return float(subprocess.check_output([sys.executable, "-c", SCRIPT], cwd=tmp_path, env=environment))

    assert run_script() == pytest.approx(np.log(2))
    assert list(tmp_path.glob("cache/**/*.nbc"))
    with (package / "core/kernels/cpu/interpolation.py").open("a") as source:
        source.write("lerp = compile_inline(lambda a, b, fraction: float32(0))\n")
    assert run_script() == pytest.approx(0, abs=1e-6)
