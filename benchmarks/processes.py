"""Measuring child processes. This imports only the standard library, as a child inherits its parent's peak memory."""

import json
import math
import os
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, NamedTuple

BENCHMARKS_DIRECTORY = Path(__file__).resolve().parent


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float = math.nan
    peak_gb: float = math.nan


def measure_process(*command: object, directory: Path | None = None, stdin: str = "") -> tuple[Cost, str]:
    """Run a command once. Returns the cost of the process and its children, and its standard output."""
    with TemporaryFile("w+") as input_file, TemporaryFile("w+") as output_file:
        input_file.write(stdin)
        input_file.seek(0)
        start = time.perf_counter()
        process = subprocess.Popen(list(map(str, command)), stdin=input_file, stdout=output_file, cwd=directory)
        _, process.returncode, usage = os.wait4(process.pid, 0)
        cost = Cost(time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1e6)
        output_file.seek(0)
        if process.returncode:
            raise SystemExit(f"{output_file.read()}\nFailed: {' '.join(map(str, command))}")
        return cost, output_file.read()


def run_benchmark_script(name: str, *arguments: object) -> Any:
    """Run a script of this directory, and parse the JSON that it prints."""
    return json.loads(measure_process(sys.executable, BENCHMARKS_DIRECTORY / name, *arguments)[1])
