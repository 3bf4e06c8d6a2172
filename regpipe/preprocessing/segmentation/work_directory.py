"""A temporary directory that holds an external tool's inputs, outputs, home and temporary files."""

import site
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from regpipe.core.threads import get_thread_count
from regpipe.core.tools import Tool, run_tool
from regpipe.errors import ToolError

if TYPE_CHECKING:
    from regpipe.core.grid import Grid
    from regpipe.core.volume import Volume

DRIVER_DIRECTORY = Path(__file__).parent / "drivers"


@dataclass
class WorkDirectory:
    tool_name: str
    path: Path
    _last_output: str = ""

    def write_input(self, stem: str, volume: "Volume") -> Path:
        """Write `volume` without its shear, which ITK rejects, and return the path."""
        from regpipe.io.images.nifti import to_nifti, write_nifti

        path = self.path / f"{stem}.nii.gz"
        write_nifti(path, to_nifti(volume.data, volume.grid.remove_shear()))
        return path

    def run_command(self, command: Sequence[object], environment: Mapping[str, str] | None = None) -> str:
        variables = dict.fromkeys(("HOME", "XDG_CACHE_HOME", "MPLCONFIGDIR", "TORCHINDUCTOR_CACHE_DIR"), str(self.path))
        variables |= {
            "PYTHONUSERBASE": site.getuserbase(),  # `pip install --user` installs under the real home
            "OPENBLAS_NUM_THREADS": "1",
            "nnUNet_def_n_proc": str(get_thread_count()),  # or nnU-Net sets torch's threads to 8
            "nnUNet_compile": "false",
            "TORCH_FORCE_WEIGHTS_ONLY_LOAD": "1",  # also if Python skips a sitecustomize.py
            "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD": "0",
        }
        self._last_output = run_tool(
            self.tool_name, command, self.path, environment={**variables, **(environment or {})}
        )
        return self._last_output

    def run_driver(self, tool: Tool, script: str, *arguments: object) -> None:
        """Run a script in drivers/, which must not import regpipe, so that torch and ITK stay out of this process."""
        self.run_command([*tool.get_python_command(), DRIVER_DIRECTORY / script, *arguments])

    def read_labels(self, stem: str, grid: "Grid") -> "Volume":
        """Read an output on the inputs' `grid`. Its header is ignored, because tools rewrite the geometry."""
        import nibabel as nib
        import numpy as np

        from regpipe.core.volume import Volume

        path = self.path / f"{stem}.nii.gz"
        if not path.is_file():  # nnU-Net v1 prints a failed case's error and exits with 0
            last_lines = self._last_output.strip().splitlines()[-10:]
            raise ToolError("\n".join([f"{self.tool_name}: wrote no result:", *last_lines]))
        labels = np.rint(np.asarray(nib.load(path).dataobj)).astype(np.int32).T
        if labels.shape != grid.shape:
            raise ToolError(f"{self.tool_name}: its result has shape {labels.shape[::-1]}, not {grid.shape[::-1]}")
        return Volume(np.ascontiguousarray(labels), grid)


@contextmanager
def open_work_directory(tool_name: str) -> Iterator[WorkDirectory]:
    with TemporaryDirectory(prefix="regpipe-") as directory:
        yield WorkDirectory(tool_name, Path(directory))
