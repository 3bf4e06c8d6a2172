"""The entry point of the executables in bin/. Each reads its job from stdin, and works in the current directory."""

import inspect
import json
import logging
import sys
from pkgutil import resolve_name
from typing import Annotated

import typer

from regpipe.cli.console import run_app
from regpipe.cli.startup import hide_pydicom
from regpipe.core.progress import logger
from regpipe.core.threads import limit_threads
from regpipe.core.version import __version__
from regpipe.errors import InputError
from regpipe.pipeline.jobs import decode_json
from regpipe.pipeline.tasks.work_directory import clear_outputs


def run_task(entry_point: str) -> None:
    """Call "module:function" with the job, decoded into the type of its `job` parameter.

    The module is imported after the threads of its libraries are limited.
    """
    # Nextflow shows a task's output to the user, who needs its warnings but not its progress.
    logger.addFilter(lambda record: record.levelno >= logging.WARNING)
    app = typer.Typer(add_completion=False, rich_markup_mode=None)

    @app.command()
    def run_job(threads: Annotated[int, typer.Option(min=1)] = 1) -> None:
        """Run one task of the pipeline. Its job is read from standard input, as JSON."""
        job_json = sys.stdin.buffer.read()
        if (version := json.loads(job_json)["version"]) != __version__:
            raise InputError(f"the pipeline is version {version}, but this regpipe is {__version__}")
        clear_outputs()
        with limit_threads(threads):
            with hide_pydicom():
                task = resolve_name(entry_point)
            task(decode_json(job_json, inspect.signature(task).parameters["job"].annotation))

    run_app(app)
