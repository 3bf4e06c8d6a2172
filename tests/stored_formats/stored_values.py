"""The values that regpipe reads or computes from stored files, for `generate_references.py` and for the tests."""

import lzma
import subprocess
import sys
from itertools import permutations

import nibabel as nib
import numpy as np
from safetensors.numpy import load_file

import regpipe
from regpipe.comparison.compare import write_comparison
from regpipe.io.derivatives import SessionFiles, load_alignment  # internal: these files have no released reader
from regpipe.spaces.transform import open_transform

SESSIONS = ("v1", "v2", "v3")
RESULT_PATTERNS = {
    "register": "result/result.json",
    "group": "pipeline/sub-001/groups/*/solver/result.json",
    "interval": "pipeline/sub-001/intervals/*/interval.json",
}
NETWORKS = ("groupnet", "unet-2stage", "voxelmorph", "vtn", "transmorph")
# At this learning rate no epoch counts as an improvement, so the scheduler's stored state determines the later steps.
RESUME_LEARNING_RATE = 5e-6
RESUME_OPTIONS = (
    *("--method=voxelmorph", "--simulated", "--size=tiny", "--spacing=8", "--device=cpu"),
    *("--epochs=6", "--steps-per-epoch=1", "--patience=2", f"--learning-rate={RESUME_LEARNING_RATE}"),
)


def run_regpipe(*arguments, cwd=None):
    subprocess.run([sys.executable, "-m", "regpipe", *map(str, arguments)], cwd=cwd, check=True)


def decompress_file(path, output_directory):
    """Decompress NAME.xz to `output_directory`/NAME."""
    output_path = output_directory / path.stem
    output_path.write_bytes(lzma.decompress(path.read_bytes()))
    return output_path


def find_metadata_path(root, name):
    [path] = root.glob(RESULT_PATTERNS[name])
    return path


def sample_evenly(array, sample_count=12):
    """`sample_count` elements at equal steps through the flattened array, without its first and last."""
    return np.ravel(array)[np.linspace(0, array.size - 1, sample_count + 2).astype(int)[1:-1]]


def select_points(mask_path, point_count):
    """The centers of foreground voxels: (3, point_count), RAS mm."""
    mask = nib.load(mask_path)
    indices = np.argwhere(mask.get_fdata())
    return nib.affines.apply_affine(mask.affine, indices[sample_evenly(np.arange(len(indices)), point_count)]).T


def summarize_array(array):
    """Samples of the central half of each axis, where the brain is, and the mean of all voxels."""
    center = array[tuple(slice(size // 4, size - size // 4) for size in array.shape)]
    return {"shape": array.shape, "mean": array.mean(dtype=float), "samples": sample_evenly(center).astype(float)}


def summarize_image(image):
    return summarize_array(image.get_fdata()) | {"affine": image.affine}


def summarize_volume(volume):
    return summarize_array(volume.data) | {"affine": volume.grid.affine}


def transform_points(root, name):
    """Points in RAS mm for each ordered pair of spaces. Only the pipeline's results have sessions and ICBM space."""
    metadata_path = find_metadata_path(root, name)
    spaces = (1, 2, 3, "mean") if name == "register" else (*SESSIONS, "icbm")
    points = select_points(metadata_path.parent / "scan1_warped_brain.nii.gz", 4)
    return {
        f"{source} to {target}": open_transform(metadata_path.parent, source, target).points(points)
        for source, target in permutations(spaces, 2)
    }


def resample_images(root, name):
    """The mean image in the first scan's space, and that resampled into the third's."""
    metadata_path = find_metadata_path(root, name)
    in_first = regpipe.apply(metadata_path, metadata_path.parent / "mean.nii.gz", source="mean", target=1, labels=False)
    in_third = regpipe.apply(metadata_path, in_first, source=1, target=3, labels=False)
    return {"mean to 1": summarize_image(in_first), "1 to 3": summarize_image(in_third)}


def summarize_session(root, label):
    files = SessionFiles(root / "pipeline/sub-001", label)
    session = files.load()
    volumes = {"scan": session.image, "corrected": session.corrected_image, "labels": session.tissue_labels}
    volumes |= {"brain": session.brain_mask, "tumor": session.tumor_mask}
    volumes |= session.secondary_images
    volumes |= zip(("icbm_scan", "icbm_brain", "icbm_tumor"), files.load_standardized(), strict=True)
    return {
        "name": session.name,
        "sources": session.sources,
        "from_template": session.template_affine,
        "landmark_count": len(session.landmarks),
        "landmark_7": session.landmarks["7"],
        "volumes": {name: summarize_volume(volume) for name, volume in volumes.items()},
    }


def read_alignment(root):
    """In reverse order, so that the matrices must be looked up by session."""
    alignment = load_alignment(root / "pipeline/sub-001", SESSIONS[::-1])
    return {"shape": alignment.grid.shape, "affine": alignment.grid.affine, "linears": np.array(alignment.affines)}


def compare_methods(root, output_directory):
    comparison = write_comparison([root / "pipeline"], output_directory)
    return {"summary": comparison.summary, "figures": [path.name for path in comparison.figures]}


def register_pair(root, **options):
    """Where `to_mean` sends points of the mean space in each of two stored scans: (2, 3, n), RAS mm."""
    scans, brains, tumors = (
        [root / f"networks/{session}_{kind}.nii.gz" for session in ("v1", "v3")]
        for kind in ("flair", "brain_mask", "tumor_mask")
    )
    result = regpipe.register(scans, brain_masks=brains, tumor_masks=tumors, device="cpu", **options)
    return np.array([scan.to_mean(select_points(brains[0], 12)) for scan in result.scans])


def compute_displacements(root, method, affine_points, work_directory):
    """A network's displacements in mm. Subtracting `affine_points` removes the linear alignment to first order."""
    weights = decompress_file(root / f"networks/{method}.safetensors.xz", work_directory)
    points = register_pair(root, method=method, weights=weights, refine=False, preserve_tumor_volume=method == "vtn")
    return points - affine_points


def resume_training(root, output_directory):
    """Finish the stored run. Returns samples of each tensor's change, in units of the initial learning rate."""
    before = load_file(decompress_file(root / "training/resume.safetensors.xz", output_directory))
    run_regpipe("train", *RESUME_OPTIONS, "--out", output_directory)
    after = load_file(output_directory / "weights.safetensors")
    changes = {name: after[name] - before[f"network/{name}"] for name in sorted(after)}
    return {name: sample_evenly(change, 3) / RESUME_LEARNING_RATE for name, change in changes.items()}
