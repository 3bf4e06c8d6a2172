"""Reference values from ANTs. One process serves all calls, because importing antspyx takes seconds."""

import atexit
import pickle
import subprocess
from functools import cache
from pathlib import Path

import numpy as np
from requirements import install_tool

from regpipe.core.tools import ANTS


@cache
def _start_server():
    command = [*install_tool(ANTS).get_python_command(), Path(__file__).with_name("ants_server.py")]
    server = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    atexit.register(server.communicate)
    return server


def _call_function(name, *arguments):
    server = _start_server()
    pickle.dump((name, arguments), server.stdin)
    server.stdin.flush()
    return np.array(pickle.load(server.stdout))


def resample_with_ants(image_path, reference_path, field_paths, interpolator="linear"):
    """The image's voxels on the reference's grid."""
    return _call_function("resample_image", str(image_path), str(reference_path), field_paths, interpolator)


def transform_points_with_ants(points, field_paths):
    """`points` are (n, 3), in LPS mm."""
    return _call_function("transform_points", points.tolist(), field_paths)
