"""One training run for each of several smoothness weights."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from regpipe.io.checkpoint import read_checkpoint
from regpipe.io.outputs import OutputDirectory
from regpipe.io.tables import write_table
from regpipe.training.config import TrainingConfig


def run_sweep(
    train: Callable[[TrainingConfig, Path], Path], config: TrainingConfig, values: Sequence[float], directory: Path
) -> Path:
    """Train into a subdirectory per smoothness value, and return the path of a table of their validation terms.

    No value is selected, because similarity alone always favors the least regularized field.
    """
    path, rows = directory / "sweep.csv", []
    is_earlier_sweep = path.is_file() and re.match(rb"smoothness,.*,weights\n", path.read_bytes())
    OutputDirectory(directory, owned_names=[path.name] if is_earlier_sweep else []).check([path.name])
    for smoothness in values:
        weights = train(replace(config, smoothness=smoothness), directory / f"smoothness-{smoothness:g}")
        validation = read_checkpoint(weights).metadata["validation"]
        rows.append({"smoothness": smoothness, **validation, "weights": weights.relative_to(directory)})
    write_table(path, list(rows[0]), (row.values() for row in rows))
    return path
