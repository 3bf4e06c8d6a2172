"""`regpipe compare`: from a cohort's metrics to a directory of tables and figures."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from regpipe.comparison.figures import FIGURE_NAMES, write_figures
from regpipe.comparison.results import read_results
from regpipe.comparison.statements import build_statements
from regpipe.comparison.study import Study
from regpipe.comparison.summary import HEADING, build_summary_table, format_latex, format_markdown
from regpipe.comparison.tables import TABLE_NAMES, write_tables
from regpipe.io.outputs import OutputDirectory

_MARKDOWN_NAME, _LATEX_NAME = "summary.md", "summary.tex"
_OUTPUT_NAMES = (_MARKDOWN_NAME, _LATEX_NAME, *TABLE_NAMES, *FIGURE_NAMES)


@dataclass(frozen=True)
class Comparison:
    """What a report displays. All text is unescaped, and contains names that users chose.

    Attributes:
        summary: The table, header first, with a row per measure and a column per method.
        statements: Sentences on the groups used, the failures and the tests.
        figures: The PNG files that were written, each beside a PDF.
    """

    summary: list[list[str]]
    statements: list[str]
    figures: list[Path]


def write_comparison(
    inputs: Sequence[str | Path], output_directory: str | Path, methods: Sequence[str] = ()
) -> Comparison:
    """Compare methods, and write tables and figures that replace any earlier comparison in `output_directory`.

    Args:
        inputs: The pipeline's results directories, or their metrics.csv. A failed.csv beside one is read too.
        methods: Those to compare, in display order. By default all, sorted by name.

    Raises:
        InputError: Names the file, the row and the cause.
    """
    paths = list(map(Path, inputs))
    output = _open_output_directory(Path(output_directory), paths)
    output.check(_OUTPUT_NAMES)
    study = Study(read_results(paths), methods)
    summary, statements = build_summary_table(study), build_statements(study)
    with output.write(_MARKDOWN_NAME) as temporary_directory:
        write_tables(study, temporary_directory)
        figure_names = write_figures(study, temporary_directory)
        (temporary_directory / _LATEX_NAME).write_text(format_latex(summary, statements), encoding="utf-8")
        (temporary_directory / _MARKDOWN_NAME).write_text(format_markdown(summary, statements), encoding="utf-8")
    return Comparison(summary, statements, [output.path / name for name in figure_names])


def _open_output_directory(directory: Path, inputs: Sequence[Path]) -> OutputDirectory:
    """Only an earlier comparison may be replaced, which the heading of its summary identifies."""
    summary = directory / _MARKDOWN_NAME
    is_comparison = summary.is_file() and summary.read_bytes().startswith(HEADING.encode())
    return OutputDirectory(directory, inputs, _OUTPUT_NAMES if is_comparison else ())
