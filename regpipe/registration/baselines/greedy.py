"""greedy, from the picsl-greedy package, with normalized cross-correlation weighted by both masks."""

from dataclasses import dataclass
from math import prod
from pathlib import Path

import numpy as np

from regpipe.core.grid import Grid
from regpipe.core.threads import get_thread_count
from regpipe.core.tools import run_tool
from regpipe.data.methods import GREEDY
from regpipe.io.images.itk import read_field
from regpipe.registration.baselines import worker
from regpipe.registration.baselines.template import FIXED, FIXED_MASK, MOVING, MOVING_MASK, TemplateBuilder

# greedy can deadlock. The timeout is tens of times its run time on one core.
_TIMEOUT_S = 300
_TIMEOUT_S_PER_VOXEL = 4e-4


@dataclass(frozen=True)
class Greedy(TemplateBuilder):
    options: str

    def register_pair(self, work_directory: Path, grid: Grid) -> np.ndarray:
        files = f"-i {FIXED} {MOVING} -gm {FIXED_MASK} -mm {MOVING_MASK} -o field.nii"
        reproducibility = "-wp 0 -seed 1"  # without -wp, the field is rounded to a tenth of a voxel
        arguments = ["-threads", get_thread_count(), files, reproducibility, self.options]
        command = [*GREEDY.get_python_command(), worker.__file__, "greedy", *arguments]
        run_tool("greedy", command, work_directory, timeout=_TIMEOUT_S + _TIMEOUT_S_PER_VOXEL * prod(grid.shape))
        return read_field(work_directory / "field.nii")[0]


PRESETS = {
    "quick": Greedy("-m WNCC 1x1x1 -n 60x40 -s 6vox 0.1vox -e 0.25", min_spacing_mm=2),
    "tuned": Greedy("-m WNCC 1x1x1 -n 60x60x20 -s 8vox 0.1vox -e 0.25"),
}


def get_version() -> str:
    return GREEDY.get_version("picsl-greedy")
