"""`regpipe run`."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from regpipe.cli import options
from regpipe.cli.options import define_option
from regpipe.data.methods import DEFAULT_METHOD, METHODS
from regpipe.data.options import CohortOptions, GroupOutputs, LastStep
from regpipe.pipeline.launch import start_nextflow

_FLAG_NAMES = ("across_surgery", "screening", "preserve_tumor_volume", "refine", "train")


class NextflowCommand(TyperCommand):
    """Also accepts Nextflow's spelling of a boolean flag: `--refine false` for `--no-refine`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        flags = {name: flag for flag in self.params if flag.name in _FLAG_NAMES for name in flag.opts}
        tokens: list[str] = []
        for token in (part for arg in args for part in (arg.split("=", 1) if arg.split("=")[0] in flags else [arg])):
            if not (tokens and tokens[-1] in flags and token.lower() in ("true", "false")):
                tokens.append(token)
            elif token.lower() == "false":
                tokens += flags[tokens.pop()].secondary_opts[:1]
        return super().parse_args(ctx, tokens)


def run_pipeline(
    context: typer.Context,
    *,
    input: Annotated[Path | None, options.INPUT] = None,
    outdir: Annotated[Path | None, define_option("outdir", "The output directory.", show_default="results")] = None,
    surgeries: options.Surgeries = None,
    date_order: options.DateOrder = None,
    across_surgery: options.AcrossSurgery = False,
    group_size: options.GroupSize = None,
    recovery_days: options.RecoveryDays = None,
    min_span_days: options.MinSpanDays = None,
    max_span_days: options.MaxSpanDays = None,
    label_scheme: options.LabelScheme = None,
    atlas: options.Atlas = None,
    prescribed_dose: options.PrescribedDose = None,
    models: options.Models = None,
    tumor_model: options.TumorModel = None,
    tissue: options.Tissue = CohortOptions.tissue,
    screening: options.Screening = True,
    until: Annotated[
        LastStep,
        define_option("until", "preprocess stops before registration, so that you can check the masks."),
    ] = "report",
    group_outputs: Annotated[
        GroupOutputs,
        define_option(
            "group_outputs", "compact stores a group's fields and metrics; full adds its images, Jacobians and page."
        ),
    ] = CohortOptions.group_outputs,
    methods: Annotated[
        str, define_option("methods", f"How to register, separated by commas: {', '.join(METHODS)}.")
    ] = DEFAULT_METHOD,
    preset: options.Preset = None,
    contrasts: options.Contrasts = None,
    preserve_tumor_volume: options.PreserveTumorVolume = False,
    weights: Annotated[
        str | None,
        define_option("weights", "A weights.safetensors for each network in --methods, separated by commas."),
    ] = None,
    refine: options.Refine = True,
    train: Annotated[
        bool, typer.Option(help="Train the networks in --methods, then register only the test subjects.")
    ] = False,
    train_options: Annotated[
        str, define_option("train_options", "Options of `regpipe train`, as in --train_options='--epochs 50 --seed 1'.")
    ] = "",
    test_share: options.TestShare = CohortOptions.test_share,
    device: options.Device = "auto",
    threads: Annotated[
        int | None,
        define_option(
            "threads",
            "CPU threads for each task. By default 1, or more if a small cohort leaves this machine's cores idle.",
            min=1,
        ),
    ] = None,
    batch_size: Annotated[
        int, define_option("batch_size", "The most groups that one task registers.", min=1)
    ] = CohortOptions.batch_size,
    queue: Annotated[str | None, define_option("queue", "With -profile slurm: the partition.")] = None,
    gpu_queue: Annotated[
        str | None, define_option("gpu_queue", "With -profile slurm,gpu: the GPU tasks' partition.")
    ] = None,
    gpu_request: Annotated[
        str, define_option("gpu_request", "With -profile slurm,gpu: a GPU task's --gres.")
    ] = "gpu:1",
    account: Annotated[str | None, define_option("account", "With -profile slurm: the account to charge.")] = None,
    registry: Annotated[
        str | None, define_option("registry", "A registry to pull the containers from, in place of the local ones.")
    ] = None,
    image_dir: Annotated[
        Path | None,
        define_option("image_dir", "The directory of the Apptainer containers, if not the pipeline's images/."),
    ] = None,
) -> None:
    """Register a cohort under Nextflow. Nextflow's own options, such as -profile and -resume, are passed on."""
    # Defaults are not passed, because they would override the values in a -params-file.
    given = {name: context.params[name] for name in options.list_given_options(context)}
    flags = (f"--{name}={str(value).lower() if isinstance(value, bool) else value}" for name, value in given.items())
    start_nextflow([*context.args, *flags])
