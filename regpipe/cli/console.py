"""Console output and exit status: a progress bar on a terminal, log lines elsewhere, errors without tracebacks."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import typer

from regpipe.cli.startup import configure_process
from regpipe.core.progress import logger
from regpipe.errors import InputError, ToolError, is_out_of_memory

_EXIT_INVALID_INPUT = 2
_EXIT_OUT_OF_MEMORY = 137  # as after SIGKILL, so that Nextflow retries the task with more memory


def run_app(app: typer.Typer) -> None:
    """Run `app`, and exit with the status that its outcome maps to."""
    configure_process()
    app.pretty_exceptions_enable = False  # they print local variables, which may hold a subject's data
    try:
        with _show_progress_bar() if sys.stderr.isatty() else _log_to_stdout():
            app()
    except InputError as error:
        print(error, file=sys.stderr)
        sys.exit(_EXIT_INVALID_INPUT)
    except ToolError as error:
        sys.exit(str(error))
    except Exception as error:
        if is_out_of_memory(error):
            print(f"Out of memory: {error}", file=sys.stderr)
            sys.exit(_EXIT_OUT_OF_MEMORY)
        if isinstance(error, OSError):  # a full disk, or a directory that is not writable
            sys.exit(f"{error.filename}: {error.strerror}" if error.filename else str(error))
        raise


@contextmanager
def _attach_handler(handler: logging.Handler, level: int) -> Iterator[None]:
    logger.setLevel(level)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)


@contextmanager
def _log_to_stdout() -> Iterator[None]:
    handler = logging.StreamHandler(sys.stdout)
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%H:%M:%S"))
    with _attach_handler(handler, logging.INFO):
        yield


@contextmanager
def _show_progress_bar() -> Iterator[None]:
    from rich.console import Console
    from rich.progress import Progress

    bar = Progress(console=Console(stderr=True), transient=True)

    class ProgressHandler(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            if not hasattr(record, "progress"):
                bar.console.print(record.getMessage(), markup=False, highlight=False)
                return
            completed, total = record.progress
            if not completed:
                for task_id in bar.task_ids:
                    bar.remove_task(task_id)
                bar.add_task(record.getMessage(), total=total)
                bar.start()
            bar.update(bar.task_ids[-1], completed=completed)

    try:
        with _attach_handler(ProgressHandler(), logging.DEBUG):
            yield
    finally:
        bar.stop()
