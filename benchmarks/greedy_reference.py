"""Time greedy on a benchmark case, as the reference for speed, and print its seconds and scores as JSON.

    python benchmarks/greedy_reference.py CASE_DIR    # needs picsl-greedy

This is greedy's cheapest use: untuned, in single precision, each session to the middle one. The time is that of one
process per pair, which reads the images and writes an uncompressed field. It excludes preparing the masks.
"""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import SimpleITK as sitk  # noqa: N813
from case_files import KINDS, list_image_paths
from score_case import score_fields

from regpipe.registration.baselines import worker

OPTIONS = "-V 0 -m WNCC 2x2x2 -n 100x50x10 -wp 0"
TIMEOUT_S = 300  # greedy can deadlock on a loaded machine


def measure_greedy(case_directory: Path, thread_count: int, work_directory: Path) -> dict[str, float]:
    scan_paths, brain_paths, tumor_paths = (list_image_paths(case_directory.resolve(), kind) for kind in KINDS)
    # greedy splits its arguments at spaces, so it gets names relative to the work directory.
    for index, scan_path in enumerate(scan_paths):
        (work_directory / f"scan{index}.nii.gz").symlink_to(scan_path)
        normal_mask = sitk.MaskNegated(sitk.ReadImage(brain_paths[index]), sitk.ReadImage(tumor_paths[index]))
        sitk.WriteImage(normal_mask, work_directory / f"mask{index}.nii")
    field_paths, fixed = (
        [work_directory / f"field{index}.nii" for index in range(len(scan_paths))],
        len(scan_paths) // 2,
    )
    zero_field = sitk.Image(normal_mask.GetSize(), sitk.sitkVectorFloat32)
    zero_field.CopyInformation(normal_mask)
    sitk.WriteImage(zero_field, field_paths[fixed])

    start = time.perf_counter()
    for moving, field_path in enumerate(field_paths):
        if moving != fixed:
            inputs = f"-i scan{fixed}.nii.gz scan{moving}.nii.gz -gm mask{fixed}.nii -mm mask{moving}.nii"
            arguments = f"-threads {thread_count} {inputs} {OPTIONS} -o {field_path.name}"
            command = [sys.executable, "-P", worker.__file__, "greedy", arguments]
            subprocess.run(command, cwd=work_directory, stdout=subprocess.DEVNULL, timeout=TIMEOUT_S, check=True)
    seconds = time.perf_counter() - start
    return {"seconds": round(seconds, 1)} | score_fields(case_directory, field_paths)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("case_directory", type=Path, metavar="CASE_DIR")
    parser.add_argument("--threads", type=int, default=2)
    arguments = parser.parse_args()
    with TemporaryDirectory() as work_directory:
        print(json.dumps(measure_greedy(arguments.case_directory, arguments.threads, Path(work_directory))))


if __name__ == "__main__":
    main()
