"""`regpipe simulate`."""

from pathlib import Path
from typing import Annotated

import typer

from regpipe.cli import options
from regpipe.cli.options import define_option
from regpipe.errors import InputError
from regpipe.io.outputs import OutputDirectory


def simulate_cohort(
    out: Annotated[Path, define_option("out", "A new or empty directory.", metavar="DIR", file_okay=False)],
    subject_count: Annotated[int, define_option("patients", "The number of subjects.", min=1)] = 3,
    resections: Annotated[
        bool,
        define_option(
            "resections", "Simulate pairs across a surgery instead, in four contrasts and BraTS-Reg's layout."
        ),
    ] = False,
    anatomy: Annotated[
        list[Path] | None,
        define_option(
            "anatomy",
            "With --resections: directories of real BraTS cases (flair, t1, t1ce, t2 and seg) to resect, "
            "instead of the template's brain.",
            metavar="DIR...",
            exists=True,
            file_okay=False,
        ),
    ] = None,
    spacing: Annotated[
        int | None, define_option("spacing", "With --resections: the voxel size in mm.", min=1, max=4, show_default="1")
    ] = None,
    seed: Annotated[int, define_option("seed", "The same seed gives the same files.", min=0)] = 0,
    threads: options.Threads = None,
) -> None:
    """Simulate a glioma cohort to try regpipe on.

    Each subject has three to five FLAIR scans with masks and true landmarks, in a samplesheet for `regpipe run`.
    """
    if not resections and (anatomy or spacing):
        raise InputError(f"--{'anatomy' if anatomy else 'spacing'}: has no effect without --resections")

    from regpipe.core.threads import limit_threads
    from regpipe.simulation.bratsreg import TRUTH_DIRECTORY, write_resections
    from regpipe.simulation.cohort import write_cohort

    output = OutputDirectory(out)
    with output.reserve(), output.write("scans.csv") as temporary_directory, limit_threads(threads):
        if any(not path.name.startswith(".regpipe-") for path in out.iterdir()):  # any file may be a real scan
            raise InputError(f"{out}: is not empty; choose a new directory")
        if resections:
            write_resections(temporary_directory, subject_count, seed, anatomy or (), spacing or 1)
            summary = f"the cases to {out}, and their tumor masks to {out / TRUTH_DIRECTORY}"
        else:
            write_cohort(temporary_directory, subject_count, seed)
            summary = f"{out / 'scans.csv'} and {out / 'surgeries.csv'}"
    typer.echo(f"Wrote {summary}")
