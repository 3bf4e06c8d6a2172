"""`regpipe measure`."""

from pathlib import Path
from typing import Annotated

import typer

from regpipe.cli import options
from regpipe.cli.startup import hide_pydicom
from regpipe.core.progress import logger


def measure_result(
    context: typer.Context,
    result: Annotated[Path, typer.Argument(help="The directory from `regpipe register`, or its result.json.")],
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The output directory.", show_default="RESULT")
    ] = None,
    tumor_masks: Annotated[list[Path] | None, options.define_files("tumor_masks", "Other tumor masks.")] = None,
    brain_masks: Annotated[list[Path] | None, options.define_files("brain_masks", "Other brain masks.")] = None,
    label_scheme: options.LabelScheme = None,
    dates: options.Dates = None,
    atlas: options.Atlas = None,
    regions: options.Regions = None,
    dose: options.Dose = None,
    prescribed_dose: options.PrescribedDose = None,
    target: options.Target = None,
    across_surgery: options.SpansSurgery = False,
    screening: options.Screening = True,
    threads: options.Threads = None,
) -> None:
    """Measure a saved result again, optionally with other masks, labels or maps, without registering.

    Give RESULT before the options. A list has one item per scan, where - keeps what the result has.
    """
    with hide_pydicom():
        from regpipe.io.result import RESULT_MANIFEST, open_result_directory, read_result
        from regpipe.pipeline.loading import load

    manifest_path = read_result(result).manifest_path
    open_result_directory(directory := out or manifest_path.parent)
    is_in_place = directory.resolve() == manifest_path.parent.resolve()
    manifest_name = manifest_path.name if is_in_place else RESULT_MANIFEST
    inputs = options.get_arguments(context, excluded=("result", "out", "across_surgery", "threads"))
    loaded = load(result, threads=threads).replace_inputs(**inputs)
    logger.info("Wrote %s", loaded.save(directory, across_surgery=across_surgery, manifest_name=manifest_name))
