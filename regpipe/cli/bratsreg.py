"""`regpipe brats-reg` and `regpipe brats-table`."""

from pathlib import Path
from typing import Annotated

import typer

from regpipe.cli import options
from regpipe.cli.options import define_option
from regpipe.cli.startup import hide_pydicom
from regpipe.core.progress import logger
from regpipe.data.architecture import NetworkSize
from regpipe.data.methods import DEFAULT_METHOD
from regpipe.data.options import Options
from regpipe.errors import InputError
from regpipe.io.outputs import OutputDirectory
from regpipe.training.config import TrainingConfig

_TEST_FRACTION = 1 / 7  # 20 of the challenge's 140 cases, as many as the paper scored

Cases = Annotated[Path, typer.Argument(help="The directory that contains BraTSReg_001, BraTSReg_002 and so on.")]
OutputPath = Annotated[
    Path, define_option("out", "The output directory. An interrupted run resumes.", metavar="DIR", file_okay=False)
]


def register_brats_cases(
    context: typer.Context,
    cases: Cases,
    out: OutputPath,
    screening: options.Screening = True,
    method: options.Method = DEFAULT_METHOD,
    preset: options.Preset = None,
    contrasts: options.Contrasts = None,
    weights: options.Weights = None,
    refine: options.Refine = True,
    preserve_tumor_volume: options.PreserveTumorVolume = False,
    tumor_masks: Annotated[
        Path | None,
        define_option(
            "tumor_masks",
            "A directory with a mask of each session's tumor and cavity, named like BraTSReg_001_00_0000_tumor.nii.gz.",
            metavar="DIR",
            exists=True,
            file_okay=False,
        ),
    ] = None,
    optional_files: Annotated[bool, typer.Option(help="Also write both fields and the warped images.")] = True,
    device: options.Device = "auto",
    threads: options.Threads = None,
) -> None:
    """Register and score BraTS-Reg cases.

    Writes the challenge's files for each case. Those with baseline landmarks are scored in scores.csv.
    """
    with hide_pydicom():
        from regpipe.core.threads import limit_threads
        from regpipe.io.bratsreg.layout import find_cases
        from regpipe.pipeline.bratsreg.run import SCORES_NAME, register_cases

    case_list = find_cases(cases, tumor_masks)
    settings = Options.from_values(context.params | {"methods": [method], "weights": [weights] if weights else None})
    with OutputDirectory(out).reserve(), limit_threads(threads):
        failures = register_cases(case_list, settings, out, optional_files)
    logger.info("Wrote %s", out / SCORES_NAME)
    if failures:
        summary = f"{len(failures)} of {len(case_list)} cases failed; fix them and run the same command again"
        raise InputError("\n".join([*failures.values(), summary]))


def write_brats_table(
    cases: Cases,
    out: OutputPath,
    test: Annotated[
        Path | None,
        define_option("test", "Score this directory's cases, instead of a fraction of CASES.", metavar="DIR"),
    ] = None,
    test_share: Annotated[
        float, define_option("test_share", "The fraction of cases that is scored.", min=0.01, max=1, show_default="1/7")
    ] = _TEST_FRACTION,
    size: Annotated[NetworkSize, define_option("size", "The networks' widths and depths.")] = TrainingConfig.size,
    spacing: Annotated[
        int, define_option("spacing", "The networks' voxel size in mm.", min=1, max=8)
    ] = TrainingConfig.spacing,
    epochs: Annotated[int, define_option("epochs", "For each of the six networks.", min=1)] = TrainingConfig.epochs,
    steps_per_epoch: Annotated[
        int | None, define_option("steps_per_epoch", "By default every case once.", min=1)
    ] = None,
    learning_rate: Annotated[
        float | None, define_option("learning_rate", "The initial value; by default as in `regpipe train`.", min=0)
    ] = None,
    smoothness: Annotated[
        float | None, define_option("smoothness", "The regularization weight; by default as in `regpipe train`.", min=0)
    ] = None,
    mixed_precision: Annotated[
        bool | None, typer.Option(help="bfloat16 convolutions; by default on a GPU only.", show_default=False)
    ] = None,
    seed: Annotated[
        int, define_option("seed", "For the split, the initial weights and the sample order.", min=0)
    ] = TrainingConfig.seed,
    device: options.Device = "auto",
    threads: options.Threads = None,
) -> None:
    """Train and score Inception-TransMorph's six variants.

    Writes the paper's Table 1 for BraTS-Reg cases that have both landmark files. The defaults are the paper's size,
    which needs a GPU. On a CPU, try --size tiny --spacing 6.
    """
    from regpipe.core.threads import limit_threads
    from regpipe.io.bratsreg.layout import find_cases
    from regpipe.pipeline.bratsreg.paper_table import split_cases, write_paper_table

    config = TrainingConfig(
        "transmorph",
        size=size,
        spacing=spacing,
        epochs=epochs,
        steps_per_epoch=steps_per_epoch,
        learning_rate=learning_rate,
        anneal=True,
        smoothness=smoothness,
        mixed_precision=mixed_precision,
        seed=seed,
    )
    splits = split_cases(find_cases(cases), find_cases(test) if test else [], test_share, seed)
    with OutputDirectory(out).reserve(), limit_threads(threads):
        table_path = write_paper_table(splits, config, out, device)
    typer.echo(table_path.read_text(encoding="utf-8"))
    logger.info("Wrote %s", table_path)
