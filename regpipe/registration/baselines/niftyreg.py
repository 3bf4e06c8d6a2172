"""NiftyReg's free-form deformation, `reg_f3d`."""

from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from regpipe.core.grid import Grid
from regpipe.core.threads import get_thread_count
from regpipe.core.tools import run_tool
from regpipe.io.images.itk import RAS_TO_LPS, read_field
from regpipe.io.images.nifti import write_image
from regpipe.io.images.reader import read_volume
from regpipe.registration.baselines.template import FIXED, FIXED_MASK, MOVING, MOVING_MASK, TemplateBuilder


@dataclass(frozen=True)
class NiftyReg(TemplateBuilder):
    options: str

    def register_pair(self, work_directory: Path, grid: Grid) -> np.ndarray:
        # Without -vel, reg_f3d silently ignores -fmask, so the reference mask excludes both tumors.
        fixed_mask, moving_mask = (read_volume(work_directory / name) for name in (FIXED_MASK, MOVING_MASK))
        write_image(work_directory / FIXED_MASK, fixed_mask.with_data(fixed_mask.data & moving_mask.data))
        files = f"-ref {FIXED} -flo {MOVING} -rmask {FIXED_MASK} -cpp spline.nii -res warped.nii"
        run_tool("NiftyReg", f"reg_f3d {files} {self.options} -omp {get_thread_count()}".split(), work_directory)
        run_tool("NiftyReg", f"reg_transform -ref {FIXED} -disp spline.nii field.nii".split(), work_directory)
        # NiftyReg writes RAS vectors, so undo the conversion from LPS in `read_field`.
        return read_field(work_directory / "field.nii")[0] * RAS_TO_LPS[:, None, None, None]


PRESETS = {
    "quick": NiftyReg("--lncc 2 -be 0.1 -sx 8 -ln 2 -maxit 50", min_spacing_mm=2),
    "tuned": NiftyReg("--lncc 3 -be 0.05 -sx 8"),
    # groupwise_niftyreg_run.sh without its affine iterations, and with the thesis's bending energy weight.
    "thesis": NiftyReg("-be 0.005", iteration_count=10, initial_template="first"),
}


def get_version() -> str:
    with TemporaryDirectory(prefix="regpipe-") as work_directory:
        return run_tool("NiftyReg", ["reg_f3d", "--version"], Path(work_directory)).strip()
