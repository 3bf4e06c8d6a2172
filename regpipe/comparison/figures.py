"""Box plots with significance bars, and the histogram of tumor change."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from matplotlib import colormaps, rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from matplotlib.transforms import offset_copy

from regpipe.comparison.metrics.definitions import ACCURACY_METRICS
from regpipe.comparison.study import ALPHA, Scores, Study

_FIGURE_STEMS = ("accuracy", "deformation", "tumor_change")
FIGURE_NAMES = tuple(f"{stem}.{suffix}" for stem in _FIGURE_STEMS for suffix in ("png", "pdf"))
_DEFORMATION_METRICS = ("centrality_mm", "folding_percent", "jacobian_sd", "inverse_consistency_mm", "stsr", "seconds")
_MAX_DICE_PANELS = 10
_MAX_WIDTH_INCHES = 13
_BAR_SPACING_POINTS = 5
_COLORS = np.array(colormaps["tab20"].colors)[np.r_[1:20:2, 0:20:2]]  # type: ignore[attr-defined]
_STYLE = {
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "pdf.fonttype": 42,  # TrueType, as journals reject Type 3 fonts
}


type Span = tuple[int, int]


def write_figures(study: Study, directory: Path) -> list[str]:
    """Write those of `FIGURE_NAMES` that have data, and return the names of the PNG files."""
    with rc_context(_STYLE):  # type: ignore[arg-type]
        figures = {stem: figure for stem, figure in zip(_FIGURE_STEMS, _build_figures(study), strict=True) if figure}
        for stem, figure in figures.items():
            figure.savefig(directory / f"{stem}.png", dpi=150)
            figure.set_layout_engine("none")  # the layout takes longer than the drawing
            figure.savefig(directory / f"{stem}.pdf", metadata={"CreationDate": None})
    return [f"{stem}.png" for stem in figures]


def stack_bars(spans: Sequence[Span]) -> list[list[Span]]:
    """Assign significance bars to rows in which none overlap, the shortest bars first."""
    rows: list[list[Span]] = []
    for left, right in sorted(spans, key=lambda span: (span[1] - span[0], span[0])):
        free_row = next((row for row in rows if all(right <= a or b <= left for a, b in row)), None)
        if free_row is None:
            rows.append(free_row := [])
        free_row.append((left, right))
    return rows


def _build_figures(study: Study) -> Iterator[Figure | None]:
    def select_scores(*metrics: str) -> list[Scores]:
        return [scores for scores in study.scores if scores.group_count and scores.measure.metric in metrics]

    accuracy = select_scores("dice")[:_MAX_DICE_PANELS] + select_scores(*ACCURACY_METRICS[1:])
    for panels in (accuracy, select_scores(*_DEFORMATION_METRICS)):
        yield _build_box_plots(panels, study) if panels else None
    yield _build_histogram(study.tumor_changes.tolist()) if len(study.tumor_changes) else None


def _build_box_plots(panels: list[Scores], study: Study) -> Figure:
    methods = study.compared_methods
    labels = [_shorten_name(name) + study.format_heading(name).removeprefix(name) for name in methods]
    bars = [
        stack_bars([(methods.index(test.first), methods.index(test.second)) for test in scores.tests if test.higher])
        for scores in panels
    ]
    headroom = _BAR_SPACING_POINTS * max(*(len(rows) + 2 for rows in bars), 3)  # 3 clears an axis's exponent
    width, height = (
        max(2.3, 0.9 + 0.33 * len(methods)),
        3 + headroom / 72 + (0.5 if any(study.variants.values()) else 0),
    )
    row_count = math.ceil(len(panels) / max(_MAX_WIDTH_INCHES // width, 1))
    column_count = math.ceil(len(panels) / row_count)
    figure = Figure((max(column_count * width, 4.6), row_count * height + 0.4), layout="constrained")
    for number, (scores, panel_bars) in enumerate(zip(panels, bars, strict=True), 1):
        panel = figure.add_subplot(row_count, column_count, number)
        _draw_boxes(panel, scores, methods, labels)
        _draw_bars(panel, panel_bars)
        panel.set_title(scores.measure.title, y=1, pad=headroom, parse_math=False)
    has_tests = any(not math.isnan(test.p) for scores in panels for test in scores.tests)
    legend = f"Bars: corrected p \N{LESS-THAN OR EQUAL TO} {ALPHA}." if has_tests else "No test was possible."
    figure.supxlabel(f"Each dot is a patient's mean. {legend}", fontsize="medium")
    return figure


def _shorten_name(name: str) -> str:
    return name if len(name) <= 24 else name[:11] + "\N{HORIZONTAL ELLIPSIS}" + name[-12:]


def _draw_boxes(panel: Axes, scores: Scores, methods: list[str], labels: list[str]) -> None:
    subject_count = len(scores.means)
    jitter = np.linspace(-0.2, 0.2, subject_count + 2)[1:-1]
    marker_size = np.clip(14 / np.sqrt(subject_count), 1.3, 4)
    for method, means in scores.means.items():
        position = methods.index(method)
        style = {"boxprops": {"facecolor": _COLORS[position % len(_COLORS)]}, "medianprops": {"color": "black"}}
        panel.boxplot(means.to_numpy(), positions=[position], widths=0.65, showfliers=False, patch_artist=True, **style)  # type: ignore[arg-type]
        panel.plot(position + jitter, means, "ko", markersize=marker_size, alpha=0.75, mew=0, zorder=3)
    values = scores.means.to_numpy()
    if scores.measure.metric == "seconds" and 0 < 30 * values.min() < values.max():
        panel.set_yscale("log")
    elif not values.any():  # or half of the axis would be negative
        panel.set_ylim(-0.05, 1)
    panel.set_xticks(range(len(methods)), labels, rotation=45, ha="right", rotation_mode="anchor", parse_math=False)
    panel.set_xlim(-0.6, len(methods) - 0.4)


def _draw_bars(panel: Axes, rows: list[list[Span]]) -> None:
    """The bars lie outside the axes, so that they do not widen the y range."""
    for level, row in enumerate(rows, 1):
        offset = level * _BAR_SPACING_POINTS
        transform = offset_copy(panel.get_xaxis_transform(), panel.figure, y=offset, units="points")  # type: ignore[arg-type]
        for left, right in row:
            x = np.repeat([left + 0.06, right - 0.06], 2)
            panel.plot(x, [0.99, 1, 1, 0.99], "k", lw=0.8, transform=transform, clip_on=False, in_layout=False)


def _build_histogram(changes: list[float]) -> Figure:
    figure = Figure((4.6, 3), layout="constrained")
    panel = figure.add_subplot()
    bins = min(max(round(math.sqrt(len(changes))), 10), 50)
    panel.hist(changes, bins, range=(0, max(changes) or 1), edgecolor="white", linewidth=0.5)
    panel.yaxis.set_major_locator(MaxNLocator(integer=True))
    panel.set(xlabel="Largest change in tumor volume\nbetween consecutive scans (% of the brain)", ylabel="Groups")
    return figure
