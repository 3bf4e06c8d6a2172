"""`regpipe train`."""

import shlex
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from regpipe.cli import options
from regpipe.cli.options import define_option
from regpipe.core.progress import logger
from regpipe.data.architecture import NetworkSize, SoftMask
from regpipe.data.methods import NETWORKS, PAIRWISE
from regpipe.data.options import CohortOptions
from regpipe.errors import InputError
from regpipe.io.outputs import OutputDirectory
from regpipe.training.config import Similarity, TrainingConfig

_CONFIG_NAMES = {field.name for field in fields(TrainingConfig)}
_SHARED_NAMES = _CONFIG_NAMES | {"weights", "group_size", "device", "threads"}
_COHORT_NAMES = {field.name for field in fields(CohortOptions)} - _SHARED_NAMES
_GROUPWISE, _PAIRWISE = "U-Nets and groupnet: ", "transmorph, voxelmorph and vtn: "
_PRESERVING = "With --preserve-tumor-volume: "


def train_model(
    context: typer.Context,
    *,
    out: Annotated[Path, define_option("out", "The run directory. An interrupted run resumes.", metavar="DIR")],
    method: Annotated[
        str, define_option("method", f"The network: {', '.join(NETWORKS)}.", metavar="NAME")
    ] = TrainingConfig.method,
    input: Annotated[Path | None, options.INPUT] = None,
    simulated: Annotated[bool, define_option("simulated", "Train on simulated subjects instead of --input.")] = False,
    weights: Annotated[
        Path | None,
        define_option(
            "weights", "Start from an earlier run's weights. On a cohort, groupnet starts from the shipped ones."
        ),
    ] = None,
    surgeries: options.Surgeries = None,
    date_order: options.DateOrder = None,
    across_surgery: options.AcrossSurgery = False,
    group_size: options.GroupSize = None,
    recovery_days: options.RecoveryDays = None,
    min_span_days: options.MinSpanDays = None,
    max_span_days: options.MaxSpanDays = None,
    models: options.Models = None,
    tumor_model: options.TumorModel = None,
    screening: options.Screening = True,
    test_share: options.TestShare = CohortOptions.test_share,
    spacing: Annotated[
        int,
        define_option("spacing", "The network's voxel size in mm. Larger is faster.", min=1, max=8),
    ] = TrainingConfig.spacing,
    smoothness: Annotated[
        float | None,
        define_option(
            "smoothness", "The regularization weight. Higher is smoother.", min=0, show_default="depends on the network"
        ),
    ] = TrainingConfig.smoothness,
    sweep: Annotated[
        str | None, define_option("sweep", "Train once for each of these values of --smoothness.", metavar="0.5,1.5,5")
    ] = None,
    device: options.Device = "auto",
    threads: options.Threads = None,
    epochs: Annotated[
        int, define_option("epochs", "Epochs for each of the network's stages.", min=1)
    ] = TrainingConfig.epochs,
    steps_per_epoch: Annotated[
        int | None,
        define_option("steps_per_epoch", "Groups per epoch.", min=1, show_default="all, or 200 simulated ones"),
    ] = TrainingConfig.steps_per_epoch,
    learning_rate: Annotated[
        float | None,
        define_option(
            "learning_rate",
            "Adam's initial learning rate.",
            min=0,
            show_default="1e-3, or 1e-4 for pairwise networks at --size paper",
        ),
    ] = TrainingConfig.learning_rate,
    patience: Annotated[
        int, define_option("patience", "Halve the learning rate after this many epochs without improvement.", min=1)
    ] = TrainingConfig.patience,
    anneal: Annotated[bool, define_option("anneal", "Anneal the learning rate to 0 instead.")] = TrainingConfig.anneal,
    weight_by_change: Annotated[
        bool, define_option("weight_by_change", "Weight each group by its change in tumor volume.")
    ] = TrainingConfig.weight_by_change,
    mixed_precision: Annotated[
        bool | None, typer.Option(help="16-bit convolutions, which save time and memory.", show_default="on a GPU")
    ] = TrainingConfig.mixed_precision,
    seed: Annotated[
        int, define_option("seed", "For the split, the initial weights and the sample order.", min=0)
    ] = TrainingConfig.seed,
    masking: Annotated[
        bool, typer.Option(help=_GROUPWISE + "exclude tumors from the similarity loss.")
    ] = TrainingConfig.masking,
    coarse_smoothness: Annotated[
        float, define_option("coarse_smoothness", "unet-2stage: --smoothness for its first stage.", min=0)
    ] = TrainingConfig.coarse_smoothness,
    csf_dice: Annotated[
        float, define_option("csf_dice", _GROUPWISE + "the weight of the CSF Dice loss.", min=0)
    ] = TrainingConfig.csf_dice,
    free_tumor: Annotated[
        bool, define_option("free_tumor", _GROUPWISE + "do not regularize in and next to the tumor.")
    ] = TrainingConfig.free_tumor,
    size: Annotated[
        NetworkSize, define_option("size", _PAIRWISE + "the published network, or a narrower and faster one.")
    ] = TrainingConfig.size,
    contrasts: Annotated[
        str | None,
        define_option(
            "contrasts",
            _PAIRWISE + "the inputs, from flair, t1, t1ce and t2, separated by commas. Every session must have them.",
            show_default="all for transmorph, else flair",
        ),
    ] = TrainingConfig.contrasts,
    inception: Annotated[
        bool, typer.Option(help="transmorph: fuse the contrasts into one image, instead of stacking them.")
    ] = TrainingConfig.inception,
    affine: Annotated[
        bool, typer.Option(help=_PAIRWISE + "align the scans linearly first, instead of trusting their headers.")
    ] = TrainingConfig.affine,
    similarity: Annotated[
        Similarity | None,
        define_option(
            "similarity", _PAIRWISE + "the similarity loss.", show_default="mse for transmorph, else correlation"
        ),
    ] = TrainingConfig.similarity,
    edge_weight: Annotated[
        float,
        define_option("edge_weight", _PAIRWISE + "the weight of the edge loss; 1 in the paper.", min=0),
    ] = TrainingConfig.edge_weight,
    preserve_tumor_volume: Annotated[
        bool,
        define_option(
            "preserve_tumor_volume",
            _PAIRWISE + "add a second stage that preserves the tumor's volume. --weights may give the first.",
        ),
    ] = TrainingConfig.preserve_tumor_volume,
    soft_mask: Annotated[
        SoftMask,
        define_option(
            "soft_mask", _PRESERVING + "how the first stage's changes in volume become a tumor mask for the second."
        ),
    ] = TrainingConfig.soft_mask,
    volume_weight: Annotated[
        float | None,
        define_option(
            "volume_weight",
            _PRESERVING + "the weight of the tumor volume loss.",
            min=0,
            show_default="1.5, or 0.3 with mse",
        ),
    ] = TrainingConfig.volume_weight,
) -> None:
    """Train a network on a cohort, or on simulated subjects. Its weights go to DIR/weights.safetensors."""
    if simulated == bool(input):
        raise InputError("give --input with your cohort's samplesheet, or --simulated, but not both")
    config, sweep_values = _build_config(context), _parse_sweep(sweep) if sweep else None
    _reject_unused_options(context, config.find_unused_fields(simulated))
    if simulated:
        _reject_unused_options(context, dict.fromkeys(_COHORT_NAMES, "with --simulated"))
    overrides = {
        "methods": [method],
        "weights": [weights] if weights else None,
        "contrasts": None,
        "tissue": "none",
        "group_size": group_size or ("2" if method in PAIRWISE else None),
    }
    cohort_options = CohortOptions.from_values(context.params | overrides)

    from regpipe.core.kernels.backend import select_backend
    from regpipe.core.threads import limit_threads
    from regpipe.io.checkpoint import read_initial_weights

    with OutputDirectory(out).reserve(), limit_threads(threads):
        backend = select_backend(device)
        initial_weights = read_initial_weights(method, weights) if input or weights else None
        if input:
            from regpipe.pipeline.training import prepare_cohort_dataset

            dataset = prepare_cohort_dataset(cohort_options, config, out)
        else:
            from regpipe.training.datasets.simulated import build_simulated_dataset

            dataset = build_simulated_dataset(config, cohort_options.rules.group_size)

        from regpipe.training.loop import train_network
        from regpipe.training.sweep import run_sweep

        run_training = partial(train_network, dataset, backend=backend, start=initial_weights)
        path = run_sweep(run_training, config, sweep_values, out) if sweep_values else run_training(config, out)
    logger.info("Wrote %s", path)


def parse_training_config(text: str) -> TrainingConfig:
    """Parse the pipeline's --train_options, which are options of `regpipe train` in one string."""
    app = typer.Typer(add_completion=False)
    app.command()(train_model)
    try:
        context = typer.main.get_command(app).make_context("train", ["--out=.", *shlex.split(text)])
    except typer.TyperException as error:
        raise InputError(f"--train_options: {error.format_message()}") from None
    except ValueError as error:
        raise InputError(f"--train_options: {error}") from None
    allowed = {*_CONFIG_NAMES, "out"} - {"method", "preserve_tumor_volume"}
    if rejected := [name for name in options.list_given_options(context) if name not in allowed]:
        raise InputError(f"--train_options: --{rejected[0]} cannot be set here")
    return _build_config(context)


def _build_config(context: Any) -> TrainingConfig:
    return TrainingConfig(**{name: context.params[name] for name in _CONFIG_NAMES})


def _reject_unused_options(context: Any, reasons: dict[str, str]) -> None:
    for name in options.list_given_options(context):
        if reason := reasons.get("smoothness" if name == "sweep" else name):
            raise InputError(f"--{name.replace('_', '-')}: has no effect {reason}")


def _parse_sweep(text: str) -> list[float]:
    try:
        values = [float(item) for item in text.split(",")]
    except ValueError:
        values = [-1]
    if not all(0 <= value < float("inf") for value in values):
        raise InputError(f"--sweep: {text!r} is not a list of non-negative numbers, separated by commas")
    return values
