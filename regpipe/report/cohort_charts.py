"""The cohort's charts, which have one curve or point for each interval between surgeries."""

from collections.abc import Sequence

from regpipe.report.charts import BLUE, ORANGE, Chart, Curve, Point
from regpipe.report.cohort_table import Interval, SubjectRow
from regpipe.report.tables import parse_interval, parse_number


def build_cohort_charts(rows: Sequence[SubjectRow]) -> list[Chart]:
    """Those that have a point."""
    trajectories, splits = [], []
    for subject, interval in [(row, interval) for row in rows for interval in row.intervals]:
        name, color = ("Flagged", ORANGE) if interval.flags else ("No flag", BLUE)
        curve = Curve(name, color, [], label=f"{subject.name}: {interval.label}", page=subject.page)
        if volumes := interval.list_volumes():
            trajectories.append(curve._replace(points=[Point(days, ml) for days, ml in volumes]))
        if split := _build_split_point(interval):
            splits.append(curve._replace(points=[split]))
    charts = [
        Chart(
            "trajectories", "Tumor volume", "Days since the interval's first tumor mask", "Volume (ml)", trajectories
        ),
        Chart("expansion_infiltration", "Pushed or invaded", "Net infiltration (ml)", "Expansion (ml)", splits),
    ]
    return [chart for chart in charts if chart.curves]


def _build_split_point(interval: Interval) -> Point | None:
    row, columns = interval.summary, ("net_infiltration_ml", "expansion_ml")
    x, y = (parse_number(row, column) for column in columns)
    return None if x is None or y is None else Point(x, y, "", *(parse_interval(row, column) for column in columns))
