"""The `regpipe` command."""

from typing import Annotated

import typer

from regpipe.cli.apply import apply_transform
from regpipe.cli.bratsreg import register_brats_cases, write_brats_table
from regpipe.cli.compare import compare_methods
from regpipe.cli.console import run_app
from regpipe.cli.fetch_models import fetch_models
from regpipe.cli.groups import list_groups
from regpipe.cli.install_tools import install_tools
from regpipe.cli.measure import measure_result
from regpipe.cli.register import ListOptionsCommand, register_scans
from regpipe.cli.run import NextflowCommand, run_pipeline
from regpipe.cli.simulate import simulate_cohort
from regpipe.cli.train import train_model
from regpipe.core.version import __version__

_PASS_UNKNOWN_OPTIONS = {"allow_extra_args": True, "ignore_unknown_options": True}

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command("register", cls=ListOptionsCommand)(register_scans)
app.command("measure", cls=ListOptionsCommand)(measure_result)
app.command("apply")(apply_transform)
app.command("groups")(list_groups)
app.command("run", cls=NextflowCommand, context_settings=_PASS_UNKNOWN_OPTIONS)(run_pipeline)
app.command("compare")(compare_methods)
app.command("train")(train_model)
app.command("brats-reg")(register_brats_cases)
app.command("brats-table")(write_brats_table)
app.command("simulate", cls=ListOptionsCommand)(simulate_cohort)
app.command("fetch-models")(fetch_models)
app.command("install-tools")(install_tools)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(__version__)
        raise typer.Exit


@app.callback()
def parse_global_options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Align a glioma patient's MRI scans over time, and measure how the tumor grew.

    \b
    One subject:  regpipe register A.nii.gz B.nii.gz --out result
    A cohort:     regpipe run --input scans.csv
    """


def main() -> None:
    run_app(app)
