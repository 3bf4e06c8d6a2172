"""Store reference files, made from simulated data by the regpipe that Python imports.

    PYTHONPATH=RELEASE_CHECKOUT python tests/stored_formats/generate_references.py tests/stored_formats/versionN

Needs `nextflow` on PATH. version1 was written by 0.1.0 (commit 66c45d2). Never regenerate an existing version.

To stay small, the files differ from regpipe's output in these ways only:
- HTML, PNG, pipeline_info/ and the pipeline's `affine` group are omitted.
- The pipeline's images and fields are subsampled to about 14 mm, and its work directory is replaced by /data.
- Except in voxelmorph, each weight tensor repeats its first 251 values. regpipe's own writer saves these checkpoints.
- Checkpoints are compressed with xz.
"""

import csv
import json
import lzma
import shutil
import sys
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import nibabel as nib
import numpy as np
import stored_values
from nibabel.processing import resample_from_to
from stored_values import NETWORKS, RESULT_PATTERNS, RESUME_OPTIONS, SESSIONS, run_regpipe

from regpipe.cli.main import app
from regpipe.io.checkpoint import Checkpoint, read_checkpoint

SUBSAMPLED_SPACING_MM = 14
WEIGHT_PERIOD = 251
RESUME_EPOCH = 4
NETWORK_OPTIONS = {
    "groupnet": "--learning-rate 3e-3",
    "unet-2stage": "--learning-rate 1e-4 --spacing 6 --group-size 2",
    "voxelmorph": "--learning-rate 3e-3 --spacing 6 --size tiny",
    "vtn": "--learning-rate 3e-3 --spacing 6 --size tiny --preserve-tumor-volume",
    "transmorph": "--learning-rate 3e-3 --spacing 6 --size tiny --contrasts flair",
}


def simulate_cohort(work_directory):
    """One subject's first three sessions, with a second contrast and labels derived from the FLAIR."""
    run_regpipe("simulate", "--patients", 1, "--out", work_directory / "cohort")
    rows = list(csv.DictReader((work_directory / "cohort/scans.csv").read_text().splitlines()))[: len(SESSIONS)]
    for row in rows:
        flair, brain = (nib.load(work_directory / "cohort" / row[kind]) for kind in ("flair", "brain_mask"))
        data, mask = flair.get_fdata(), brain.get_fdata() > 0
        labels = mask * (1 + (data > np.median(data[mask])))
        for kind, array in {"t2": 40 * np.sqrt(data), "labels": labels}.items():
            row[kind] = f"001/{row['session']}/{kind}.nii.gz"
            nib.save(nib.Nifti1Image(array.astype(np.int16), flair.affine), work_directory / "cohort" / row[kind])
    (work_directory / "cohort/scans.csv").write_text(
        "".join(",".join(cells) + "\n" for cells in [rows[0], *map(dict.values, rows)])
    )


def write_prepared_series(work_directory, output_directory, sessions, shape, spacing, center_mask):
    """Skull-stripped scans and their masks on one oblique grid, centered on the first session's `center_mask`."""
    output_directory.mkdir(parents=True)
    center = stored_values.select_points(work_directory / f"cohort/001/v1/{center_mask}.nii.gz", 1000).mean(axis=1)
    axes = nib.eulerangles.euler2mat(0.1, -0.05, 0.08) * spacing
    grid = shape, nib.affines.from_matvec(axes, center - axes @ shape / 2)
    for session in sessions:
        arrays = {
            kind: resample_from_to(
                nib.load(work_directory / f"cohort/001/{session}/{kind}.nii.gz"), grid, order
            ).get_fdata()
            for kind, order in {"flair": 1, "brain_mask": 0, "tumor_mask": 0}.items()
        }
        for kind, array in arrays.items():
            image = nib.Nifti1Image((array * arrays["brain_mask"]).astype(np.int16), grid[1])
            nib.save(image, output_directory / f"{session}_{kind}.nii.gz")


def store_result(work_directory, root):
    write_prepared_series(work_directory, root / "scans", SESSIONS, (26, 30, 18), (2, 2, 3), "tumor_mask")
    scans, brains, tumors = (sorted((root / "scans").glob(f"*_{kind}*")) for kind in ("flair", "brain", "tumor"))
    options = ["--brain-masks", *brains, "--tumor-masks", *tumors, "--dates", 0, 120, 260, "--device", "cpu"]
    run_regpipe("register", *scans, *options, "--out", root / "result")
    (root / "result/report.html").unlink()


def subsample_image(path):
    """Keep the header, except for its grid. Fields are extrapolated first, so that they still cover their images."""
    image = nib.load(path, mmap=False)
    steps = np.rint(SUBSAMPLED_SPACING_MM / nib.affines.voxel_sizes(image.affine)).astype(int)
    data = image.dataobj.get_unscaled()
    if data.ndim == 5:
        data = np.pad(data, [*((0, step - 1) for step in steps), (0, 0), (0, 0)], "reflect", reflect_type="odd")
    affine = image.affine @ np.diag([*steps, 1])
    subsampled = nib.Nifti1Image(data[:: steps[0], :: steps[1], :: steps[2]], None, image.header)
    subsampled.set_qform(affine, int(image.header["qform_code"]))
    subsampled.set_sform(affine, int(image.header["sform_code"]))
    subsampled.header.set_slope_inter(image.dataobj.slope, image.dataobj.inter)
    nib.save(subsampled, path)


def run_pipeline(work_directory):
    options = "--input cohort/scans.csv --methods solver,affine --contrasts flair,t2 --tissue none --device cpu"
    run_regpipe("run", *options.split(), cwd=work_directory)


def store_pipeline(work_directory, root):
    omitted = shutil.ignore_patterns("*.html", "*.png", "pipeline_info", "affine")
    shutil.copytree(work_directory / "results", root / "pipeline", ignore=omitted)
    for path in (root / "pipeline").rglob("*.nii.gz"):
        subsample_image(path)
    for path in (root / "pipeline").rglob("*.json"):
        path.write_text(path.read_text().replace(str(work_directory), "/data"))


def compress_file(path, output_path):
    output_path.parent.mkdir(exist_ok=True)
    output_path.write_bytes(lzma.compress(path.read_bytes()))


def store_network_inputs(work_directory, root):
    write_prepared_series(work_directory, root / "networks", ("v1", "v3"), (34, 40, 28), (5, 5, 6), "brain_mask")


def store_networks(work_directory, root, methods=NETWORKS):
    for method in methods:
        options = f"--simulated --epochs 1 --steps-per-epoch 4 {NETWORK_OPTIONS[method]}"
        run_regpipe("train", "--method", method, *options.split(), "--device", "cpu", "--out", work_directory / method)
        path = work_directory / method / "weights.safetensors"
        if method != "voxelmorph":
            checkpoint = read_checkpoint(path)
            arrays = {name: np.resize(a.ravel()[:WEIGHT_PERIOD], a.shape) for name, a in checkpoint.arrays.items()}
            replace(checkpoint, arrays=arrays).write(path)
        compress_file(path, root / f"networks/{method}.safetensors.xz")


def store_resume_file(work_directory, root):
    """The file that a run leaves if it is killed after `RESUME_EPOCH` epochs."""
    write_checkpoint = Checkpoint.write

    def write_and_store(checkpoint, path):
        write_checkpoint(checkpoint, path)
        if checkpoint.metadata.get("at", {}).get("epoch") == RESUME_EPOCH:
            compress_file(path, root / "training/resume.safetensors.xz")

    with patch.object(Checkpoint, "write", write_and_store):
        app(["train", *RESUME_OPTIONS, "--out", str(work_directory / "uninterrupted")], standalone_mode=False)


def store_expected_values(work_directory, root):
    (work_directory / "resumed").mkdir()
    affine_points = stored_values.register_pair(root, method="affine")
    expected = {
        "points": {name: stored_values.transform_points(root, name) for name in RESULT_PATTERNS},
        "images": {name: stored_values.resample_images(root, name) for name in RESULT_PATTERNS},
        "visits": {session: stored_values.summarize_session(root, session) for session in SESSIONS},
        "alignment": stored_values.read_alignment(root),
        "comparison": stored_values.compare_methods(root, work_directory / "comparison"),
        "networks": {
            name: stored_values.compute_displacements(root, name, affine_points, work_directory) for name in NETWORKS
        },
        "resume": stored_values.resume_training(root, work_directory / "resumed"),
    }
    text = json.dumps(expected, default=lambda array: array.astype(float).round(6).tolist())
    (root / "expected.json").write_text(text + "\n")


def generate_references(root):
    root.mkdir()
    with TemporaryDirectory() as name:
        work_directory = Path(name).resolve()
        simulate_cohort(work_directory)
        run_pipeline(work_directory)
        for store in (store_result, store_pipeline, store_network_inputs, store_networks, store_resume_file):
            store(work_directory, root)
        store_expected_values(work_directory, root)


if __name__ == "__main__":
    generate_references(Path(sys.argv[1]).resolve())
