"""`regpipe register`."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from regpipe.cli import options
from regpipe.cli.startup import hide_pydicom
from regpipe.core.progress import logger
from regpipe.data.methods import DEFAULT_METHOD
from regpipe.errors import InputError


class ListOptionsCommand(TyperCommand):
    """Expands `--brain-masks a b c`, which a shell glob produces, to a repeated option."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        list_options = {name for option in self.params if option.multiple for name in option.opts}
        expanded: list[str] = []
        option = None
        for argument in args:
            if argument.startswith("--"):  # "-" is a missing item, and -30 a day number
                option = argument.partition("=")[0]
            elif option in list_options and expanded[-1] != option:
                expanded.append(option)
            expanded.append(argument)
        return super().parse_args(ctx, expanded)


def register_scans(
    context: typer.Context,
    scans: Annotated[
        list[Path],
        typer.Argument(
            metavar="SCANS...",
            help="Two or more scans of one contrast, preferably FLAIR, in date order: files or DICOM directories.",
        ),
    ],
    out: Annotated[Path, typer.Option(metavar="DIR", help="The output directory; open report.html in it.")],
    brain_masks: Annotated[
        list[Path] | None, options.define_files("brain_masks", "One per scan, on any grid. Estimated if not given.")
    ] = None,
    tumor_masks: Annotated[
        list[Path] | None,
        options.define_files(
            "tumor_masks", "One per scan, on any grid. Excluded from the similarity measure; growth needs two."
        ),
    ] = None,
    t1: Annotated[
        list[Path] | None, options.define_files("t1", "Each session's T1 image, to be matched as well.")
    ] = None,
    t1ce: Annotated[
        list[Path] | None, options.define_files("t1ce", "Each session's contrast-enhanced T1 image, likewise.")
    ] = None,
    t2: Annotated[list[Path] | None, options.define_files("t2", "Each session's T2 image, likewise.")] = None,
    dates: options.Dates = None,
    labels: Annotated[
        list[Path] | None, options.define_files("labels", "One label map per scan, for Dice overlap.")
    ] = None,
    landmarks: Annotated[
        list[Path] | None,
        options.define_files(
            "landmarks", "One table (Landmark,X,Y,Z in LPS mm) or .mrk.json per scan, for the landmark error."
        ),
    ] = None,
    label_scheme: options.LabelScheme = None,
    atlas: options.Atlas = None,
    regions: options.Regions = None,
    dose: options.Dose = None,
    prescribed_dose: options.PrescribedDose = None,
    target: options.Target = None,
    models: options.Models = None,
    tumor_model: options.TumorModel = None,
    tissue: options.Tissue = "none",
    space: options.Space = "auto",
    screening: options.Screening = True,
    method: options.Method = DEFAULT_METHOD,
    preset: options.Preset = None,
    contrasts: options.Contrasts = None,
    weights: options.Weights = None,
    refine: options.Refine = True,
    preserve_tumor_volume: options.PreserveTumorVolume = False,
    device: options.Device = "auto",
    threads: options.Threads = None,
    across_surgery: options.SpansSurgery = False,
    report: Annotated[bool, typer.Option(help="Also write the metrics, the growth and the page.")] = True,
) -> None:
    """Align one subject's scans, and measure the tumor's growth.

    List the scans before the options. In an option's list, - stands for a session that has none.
    FILE::NAME selects a structure of a mask.
    """
    if len(scans) < 2:
        raise InputError(
            "two or more scans are needed: list them before the options, or for a samplesheet use `regpipe run`"
        )
    with hide_pydicom():
        from regpipe.io.result import open_result_directory
        from regpipe.pipeline.subject import register

    open_result_directory(out)  # fail before the registration if the result cannot be written
    arguments = options.get_arguments(context, excluded=("scans", "out", "report", "across_surgery"))
    logger.info("Wrote %s", register(scans, **arguments).save(out, report=report, across_surgery=across_surgery))
