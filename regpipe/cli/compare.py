"""`regpipe compare`."""

from pathlib import Path
from typing import Annotated

import typer

from regpipe.data.options import split_list


def compare_methods(
    results: Annotated[list[Path], typer.Argument(help="Directories from `regpipe run`, or their metrics.csv.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="The directory for the tables and plots.")],
    methods: Annotated[
        str, typer.Option(metavar="A,B,...", help="Only these, in this order.", show_default="all")
    ] = "",
) -> None:
    """Compare the methods that a cohort was run with.

    Writes a summary table, paired tests and plots.
    """
    from regpipe.comparison.compare import write_comparison
    from regpipe.comparison.summary import format_text

    comparison = write_comparison(results, out, split_list(methods))
    typer.echo(format_text(comparison.summary, comparison.statements).encode())  # a locale may lack the arrows
