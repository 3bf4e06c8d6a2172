"""What timing.py measures inside a process. Each probe prints [seconds, CPU seconds] for each call that it times.

python benchmarks/timing_probes.py PROBE ARGUMENT...
"""

import csv
import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from case_files import KINDS, list_image_paths
from isal import isal_zlib

from regpipe.core.threads import limit_threads, parallel_map

costs: list[tuple[float, float]] = []


def time_call(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    wall_start, cpu_start = time.perf_counter(), time.process_time()
    result = function(*arguments, **keywords)
    costs.append((time.perf_counter() - wall_start, time.process_time() - cpu_start))
    return result


def decompress_file(path: Path) -> bytes:
    return isal_zlib.decompress(path.read_bytes(), wbits=31)


def time_gzip(output_directory: str, *input_paths: str) -> None:
    """Decompress the files that a command read, and recompress those that it wrote."""
    time_call(parallel_map, lambda path: len(decompress_file(Path(path))), input_paths)
    outputs = parallel_map(decompress_file, Path(output_directory).rglob("*.gz"))
    time_call(parallel_map, lambda data: len(isal_zlib.compress(data, 1)), outputs)


def time_csv_parsing(table_path: str) -> None:
    with Path(table_path).open(newline="") as file:
        time_call(sum, (1 for _ in csv.reader(file)))


def time_api(case_directory: str) -> None:
    """A second `regpipe.register`, the solver's part in it, and the metrics and growth of its result."""
    import regpipe
    from regpipe.comparison.metrics.group import compute_group_metrics
    from regpipe.growth.measure import measure_growth

    scans, brain_masks, tumor_masks = (list_image_paths(Path(case_directory), kind) for kind in KINDS)
    for _ in range(2):
        costs.clear()
        result = time_call(regpipe.register, scans, brain_masks=brain_masks, tumor_masks=tumor_masks)
        costs.append((result.seconds, float("nan")))
        result.mean  # noqa: B018  (every saved result computes it, with or without metrics)
        time_call(compute_group_metrics, result)
        time_call(measure_growth, result)


if __name__ == "__main__":
    with limit_threads(None):
        {"gzip": time_gzip, "csv": time_csv_parsing, "api": time_api}[sys.argv[1]](*sys.argv[2:])
    print(json.dumps(costs))
