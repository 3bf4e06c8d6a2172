"""`regpipe apply`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from regpipe.cli import options
from regpipe.cli.startup import hide_pydicom
from regpipe.core.progress import logger
from regpipe.errors import InputError


def _define_space(option: str, description: str) -> Any:
    return typer.Option(option, metavar="SPACE", help=description)


def _define_file(description: str) -> Any:
    return typer.Option(metavar="FILE", help=description)


def apply_transform(
    result: Annotated[Path, typer.Argument(help="The directory from `regpipe register`, or its result.json.")],
    source: Annotated[str, _define_space("--from", "INPUT's space: mean, icbm, or a scan's number, session or file.")],
    target: Annotated[str, _define_space("--to", "The output's space, named likewise.")],
    input_path: Annotated[
        Path | None,
        typer.Argument(metavar="INPUT", help="An image, a label map, or a table of Landmark,X,Y,Z in LPS mm."),
    ] = None,
    out: Annotated[Path | None, _define_file("The transformed INPUT: .nii.gz, .nii or .csv.")] = None,
    labels: Annotated[
        bool | None, typer.Option(help="Nearest-neighbor or linear interpolation. By default the values decide.")
    ] = None,
    reference: Annotated[Path | None, _define_file("An image in the --to space that defines the output grid.")] = None,
    save_transform: Annotated[Path | None, _define_file("Also write the field, for antsApplyTransforms -t.")] = None,
    threads: options.Threads = None,
) -> None:
    """Transform an image, labels or points from one session to another.

    Or to and from the scans' mean, or the ICBM template.
    """
    if input_path and not out:
        raise InputError(f"--out: is required, as the path of the transformed {input_path}")
    with hide_pydicom():
        from regpipe.core.threads import limit_threads
        from regpipe.spaces.apply import apply

    with limit_threads(threads):
        apply(
            result,
            input_path,
            source=source,
            target=target,
            labels=labels,
            reference=reference,
            out=out,
            save_transform=save_transform,
        )
    for path in filter(None, (out, save_transform)):
        logger.info("Wrote %s", path)
