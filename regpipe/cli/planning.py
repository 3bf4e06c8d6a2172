"""The entry point of PLAN, which needs the command line's parser for `--train_options`."""

import typer

from regpipe.cli.train import parse_training_config
from regpipe.pipeline.jobs import PlanJob
from regpipe.pipeline.tasks.plan import parse_options, write_plan


def plan_cohort(job: PlanJob) -> None:
    options = parse_options(job.options)
    typer.echo(write_plan(job, options, parse_training_config(options.train_options) if options.train else None))
