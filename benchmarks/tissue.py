"""Dice and CPU time of the built-in tissue segmentation, compared with Atropos on the same preprocessed images.

    python benchmarks/tissue.py DATA CACHE

DATA holds `followup/` and `glioma/`. CACHE keeps Atropos's outputs between runs. Atropos needs
`regpipe install-tools ants`. No constant of the segmentation was chosen on these cases.
"""

import argparse
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from hashlib import sha256
from pathlib import Path
from time import process_time

import numpy as np

from regpipe.core.resampling import resample_volume
from regpipe.core.threads import limit_threads
from regpipe.core.tools import ANTS
from regpipe.core.volume import Volume
from regpipe.data.session import Session
from regpipe.io import icbm
from regpipe.io.images.reader import read_volume
from regpipe.io.session import read_session
from regpipe.preprocessing.coregistration.contrasts import coregister_contrasts
from regpipe.preprocessing.normalization import normalize_session
from regpipe.preprocessing.segmentation.tissue.images import build_classifier_input, relabel_by_intensity
from regpipe.preprocessing.segmentation.tissue.mixture import fit_tissue_mixture
from regpipe.preprocessing.segmentation.work_directory import WorkDirectory
from regpipe.simulation.head import TISSUE_INTENSITIES
from regpipe.simulation.scanner import Scanner, acquire_image
from regpipe.simulation.subject import SimulatedSubject

CSF, GM, WM = 1, 2, 3  # the simulator's numbering
FROM_BIDS = np.array([0, GM, WM, CSF], np.int32)
LABELS_BY_INTENSITY = {"T1": (CSF, GM, WM), "FLAIR": (CSF, WM, GM)}
FREESURFER_CSF = (4, 5, 14, 15, 24, 43, 44)
FREESURFER_WM = (2, 7, 16, 28, 41, 46, 60)  # with the brainstem and the ventral diencephalon


@dataclass(frozen=True)
class Case:
    """A preprocessed session, and its reference labels (1 CSF, 2 GM, 3 WM) on any grid, if it has any."""

    session: Session
    reference: Volume | None = None

    @property
    def contrast(self) -> str:
        return "T1" if self.session.secondary_images else "FLAIR"


def simulate_flair(seed: int) -> Case:
    scan = SimulatedSubject(np.random.default_rng(seed), 400).simulate_session(400)
    return Case(Session("simulated", scan.image, scan.brain_mask, scan.tumor_mask), scan.tissue_labels)


def simulate_t1(seed: int) -> Case:
    """The ICBM tissue maps at T1 intensities, with the simulator's slice profile, bias field and noise."""
    rng, brain = np.random.default_rng(seed), icbm.load_brain_mask()
    gray, white = icbm.load_gray_matter().data, icbm.load_white_matter().data
    fractions = np.array([(1 - gray - white).clip(0), gray, white])
    ideal = brain.with_data(np.tensordot(np.float32([*TISSUE_INTENSITIES["t1"][:2], 1]), fractions, 1) * brain.data)
    scanner = Scanner.draw_random(rng)
    to_template = np.linalg.inv(scanner.pose)
    t1 = acquire_image(resample_volume(ideal, scanner.fine_grid, to_template), scanner.grid, rng)
    t1, mask = t1.with_data(t1.data.astype(np.float32)), resample_volume(brain, scanner.grid, to_template)
    resampled = [resample_volume(brain.with_data(fraction), scanner.grid, to_template).data for fraction in fractions]
    labels = 1 + np.argmax(resampled, 0)
    session = Session("simulated", t1, mask, secondary_images={"t1": t1})
    return Case(session, mask.with_data((labels * mask.data).astype(np.int32)))


def read_followup(directory: Path, contrast: str) -> Case:
    registered = directory / "registered"
    files = {stem: registered / f"{stem}.nii.gz" for stem in {"flair", contrast.lower()}}
    session = read_session(files | {"brain_mask": directory / "brain.nii.gz", "tumor_mask": registered / "seg.nii.gz"})
    synthseg = read_volume(registered / "synthseg.nii.gz", "synthseg")
    conditions = [np.isin(synthseg.data, FREESURFER_CSF), np.isin(synthseg.data, FREESURFER_WM), synthseg.data > 0]
    return Case(normalize_session(session), synthseg.with_data(np.select(conditions, [CSF, WM, GM]).astype(np.int32)))


def read_brats(directory: Path) -> Case:
    stems = {"flair": "flair", "t1": "t1", "tumor_mask": "seg"}
    session = read_session({column: directory / f"{stem}.nii.gz" for column, stem in stems.items()})
    return Case(normalize_session(coregister_contrasts(session)))


def list_cases(data: Path) -> Iterator[tuple[str, Callable[[], Case]]]:
    for contrast, simulate in (("T1", simulate_t1), ("FLAIR", simulate_flair)):
        for seed in (10, 11, 12):
            yield f"simulated {seed}", partial(simulate, seed)
        for week in ("week-013", "week-045", "week-049") if contrast == "T1" else ("week-013",):
            yield week, partial(read_followup, data / "followup" / week, contrast)
    yield "BraTS 01481", partial(read_brats, data / "glioma" / "01481")


def run_atropos(image: Volume, cache: Path) -> Volume:
    """Atropos's classes as `--tissue atropos` computes them, cached by the voxel values of `image`."""
    work_directory = WorkDirectory("Atropos", cache.absolute() / sha256(image.data.tobytes()).hexdigest()[:16])
    if not (work_directory.path / "classes.nii.gz").exists():
        work_directory.path.mkdir(parents=True, exist_ok=True)
        work_directory.run_driver(ANTS, "atropos.py", work_directory.write_input("image", image))
    return work_directory.read_labels("classes", image.grid)


def compute_dice(labels: Volume, reference: Volume) -> np.ndarray:
    """Dice of CSF, GM and WM over the voxels that both label, on the grid of `labels`."""
    expected = resample_volume(reference, labels.grid).data
    confusion = np.bincount((4 * labels.data + expected).ravel(), minlength=16).reshape(4, 4)[1:, 1:]
    return 2 * confusion.diagonal() / (confusion.sum(0) + confusion.sum(1))


def format_dice(labels: Volume, reference: Volume | None) -> str:
    return " / ".join(f"{dice:.2f}" for dice in compute_dice(labels, reference)) if reference else ""


@limit_threads(1)
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("cache", type=Path)
    arguments = parser.parse_args()
    print("Dice of CSF / GM / WM. CPU seconds are those of `build_classifier_input` + `fit_tissue_mixture`.\n")
    print("| Scan | Contrast | Spacing, mm | Built-in | Atropos | Built-in against Atropos | CPU seconds |")
    print("| --- " * 7 + "|")
    for name, load_case in list_cases(arguments.data):
        case = load_case()
        start = process_time()
        image = build_classifier_input(case.session)
        fit_start = process_time()
        labels = fit_tissue_mixture(image, image.with_data(image.data > 0), case.contrast, name)
        seconds = f"{fit_start - start:.2f} + {process_time() - fit_start:.2f}"
        labels = labels.with_data(FROM_BIDS[labels.data])
        classes = run_atropos(image, arguments.cache)
        atropos = relabel_by_intensity(classes, image, LABELS_BY_INTENSITY[case.contrast], name)
        spacing = " x ".join(f"{mm:.2g}" for mm in sorted(image.grid.spacing))
        scores = format_dice(labels, case.reference), format_dice(atropos, case.reference), format_dice(labels, atropos)
        print("|", " | ".join([name, case.contrast, spacing, *scores, seconds]), "|", flush=True)


if __name__ == "__main__":
    main()
