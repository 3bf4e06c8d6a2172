"""Starting the user's Nextflow on the pipeline's files."""

import os
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from regpipe.errors import InputError


def get_pipeline_directory() -> Path:
    """The directory of main.nf: inside the package in a wheel, and the repository's root in a clone."""
    directory = Path(__file__).parent
    return directory / "nextflow" if (directory / "nextflow").is_dir() else directory.parents[1]


def start_nextflow(arguments: Sequence[str]) -> NoReturn:
    """Replace this process with `nextflow run`, so that signals and the exit status are Nextflow's own."""
    nextflow = shutil.which("nextflow")
    if nextflow is None:
        raise InputError(
            "nextflow: not found on PATH. A cohort needs Nextflow 24.10 or later, and Java: see nextflow.io, or run "
            "`conda install -c bioconda nextflow`. For one subject, `regpipe register` needs neither."
        )
    # The executables in bin/ must find this Python, even if its environment is not activated.
    path = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
    environment = os.environ | {"PATH": path}
    if environment.get("LC_ALL") in ("C", "POSIX"):  # Java could not name a file with an accent
        environment["LC_ALL"] = "C.UTF-8"
    os.execve(nextflow, [nextflow, "run", str(get_pipeline_directory()), *arguments], environment)
