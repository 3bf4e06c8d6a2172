"""GM, WM and CSF labels in normal-appearing tissue, from the built-in mixture model, Atropos or FSL's FAST."""

import os
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from regpipe.core.tools import ANTS, Tool, require_tools
from regpipe.data.cohort import BUILT_IN_SOURCE
from regpipe.preprocessing.segmentation.work_directory import WorkDirectory, open_work_directory

if TYPE_CHECKING:
    from regpipe.core.volume import Volume
    from regpipe.data.session import Session


class _FastTool(Tool):
    @property
    def is_installed(self) -> bool:
        """fslpy looks for FSL's programs under $FSLDIR, not on PATH."""
        return super().is_installed and Path(os.environ.get("FSLDIR") or os.devnull, "bin", "fast").is_file()


TISSUE_TOOLS = {
    "atropos": ANTS,
    "fast": _FastTool("FSL FAST", "pip install fslpy && export FSLDIR=/path/to/fsl", modules=["fsl"]),
}
_TISSUE_NAMES = {1: "GM", 2: "WM", 3: "CSF"}  # BIDS's numbering
_LABELS_BY_INTENSITY = {"T1": (3, 1, 2), "FLAIR": (3, 2, 1)}


def segment_tissue(session: "Session", method: str) -> "Session":
    """Fill in `tissue_labels` from the T1, or else the primary image. The session needs a brain mask.

    The labels lie on a crop of that image's grid, with a spacing of at least 1 mm.
    """
    from regpipe.preprocessing.segmentation.tissue.images import build_classifier_input, relabel_by_intensity
    from regpipe.preprocessing.segmentation.tissue.mixture import fit_tissue_mixture

    contrast = "T1" if "t1" in session.secondary_images else session.primary_contrast.upper()
    class_order = "FLAIR" if contrast == "FLAIR" else "T1"  # a T2 is inverted
    image, source = build_classifier_input(session), BUILT_IN_SOURCE
    if method == "builtin":
        labels = fit_tissue_mixture(image, image.with_data(image.data > 0), class_order, session.name)
    else:
        require_tools([TISSUE_TOOLS[method]])
        with open_work_directory(TISSUE_TOOLS[method].name) as work_directory:
            classes, source = (_run_atropos if method == "atropos" else _run_fast)(work_directory, image)
        labels = relabel_by_intensity(classes, image, _LABELS_BY_INTENSITY[class_order], session.name)
    sources = session.sources | {"labels": f"{source} on {contrast}"}
    return replace(session, tissue_labels=labels, tissue_names=dict(_TISSUE_NAMES), sources=sources)


def _run_atropos(work_directory: WorkDirectory, image: "Volume") -> tuple["Volume", str]:
    work_directory.run_driver(ANTS, "atropos.py", work_directory.write_input("image", image))
    return work_directory.read_labels("classes", image.grid), f"Atropos (antspyx {ANTS.get_version('antspyx')})"


def _run_fast(work_directory: WorkDirectory, image: "Volume") -> tuple["Volume", str]:
    from fsl.utils.platform import platform
    from fsl.wrappers import fast

    # N: the image is bias-corrected already. t only orders the classes, and has no value for FLAIR.
    path = str(work_directory.write_input("image", image))
    command = fast(path, out="fast", n_classes=3, t=1, N=True, nopve=True, cmdonly=True)
    work_directory.run_command(command, {"FSLOUTPUTTYPE": "NIFTI_GZ"})
    return work_directory.read_labels(
        "fast_seg", image.grid
    ), f"FAST (FSL {platform.fslVersion or 'of unknown version'})"
