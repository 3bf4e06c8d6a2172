"""The summary table: a row per measure and a column per method, in Markdown, LaTeX or plain text."""

import math
import re

import numpy as np

from regpipe.comparison.study import Scores, Study

type Table = list[list[str]]

HEADING = "# regpipe: comparison of methods"
_MISSING_CELL = "n/a"
_LATEX_ESCAPES = str.maketrans(
    {
        **{character: "\\" + character for character in "#$%&_{}"},
        **{character: "{" + character + "}" for character in "[]*"},  # after \\ they would be its arguments
        "\\": r"\textbackslash{}",
        "^": r"\textasciicircum{}",
        "~": r"\textasciitilde{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "\N{PLUS-MINUS SIGN}": r"$\pm$",
        "\N{SUPERSCRIPT TWO}": "$^2$",
        "\N{UPWARDS ARROW}": r"$\uparrow$",
        "\N{DOWNWARDS ARROW}": r"$\downarrow$",
    }
)


def build_summary_table(study: Study) -> Table:
    return [
        ["Metric", "Patients", *map(study.format_heading, study.methods)],
        *(
            [s.measure.title, str(len(s.means)), *(_format_cell(s, method) for method in study.methods)]
            for s in study.scores
        ),
        ["Groups finished", "", *(str(study.finished_counts[method]) for method in study.methods)],
        ["Groups failed", "", *(str(study.failed_counts[method]) for method in study.methods)],
    ]


def format_markdown(table: Table, statements: list[str]) -> str:
    def escape_text(text: str) -> str:
        return re.sub(r"[\\`*_\[\]<>|&#~$]", r"\\\g<0>", text)

    header, *body = (map(escape_text, row) for row in table)
    rows = ("| " + " | ".join(row) + " |" for row in (header, ["---"] * len(table[0]), *body))
    return "\n".join([HEADING, "", *rows, "", *(f"- {escape_text(statement)}" for statement in statements), ""])


def format_latex(table: Table, statements: list[str]) -> str:
    """A `table` environment that needs no package, with the statements as its caption."""
    header, *body = (" & ".join(cell.translate(_LATEX_ESCAPES) for cell in row) + r" \\" for row in table)
    lines = [
        r"\begin{table}",
        r"\centering\footnotesize",
        r"\caption{" + " ".join(statements).translate(_LATEX_ESCAPES) + "}",
        r"\begin{tabular}{l" + "r" * (len(table[0]) - 1) + "}",
        *(r"\hline", header, r"\hline", *body, r"\hline"),
        r"\end{tabular}",
        r"\end{table}",
    ]
    return "\n".join([*lines, ""])


def format_text(table: Table, statements: list[str]) -> str:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return "\n".join([*("  ".join(map(str.ljust, row, widths)).rstrip() for row in table), "", *statements])


def _format_cell(scores: Scores, method: str) -> str:
    if method not in scores.means:
        return _MISSING_CELL
    means = scores.means[method].to_numpy()
    numbers = [means.mean(), means.std(ddof=1)] if len(means) > 1 else [means[0]]
    number_format = _select_format(float(np.abs(numbers).max()))
    return " \N{PLUS-MINUS SIGN} ".join(f"{number:{number_format}}" for number in numbers) + " *" * scores.is_best(
        method
    )


def _select_format(magnitude: float) -> str:
    """The format that shows three significant digits."""
    if not magnitude:
        return ".0f"
    return f".{max(0, 2 - math.floor(math.log10(magnitude)))}f" if 1e-3 <= magnitude < 1e7 else ".1e"
