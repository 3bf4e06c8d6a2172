"""A subject's charts: tumor volume, its change and the tissue's shift over time."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from regpipe.data.label_schemes import WHOLE_TUMOR
from regpipe.growth.shift import BANDS_MM
from regpipe.report.charts import (
    BLUE,
    FOREGROUND,
    GRAY,
    GREEN,
    ORANGE,
    PURPLE,
    SKY_BLUE,
    VERMILION,
    Chart,
    Curve,
    Point,
)
from regpipe.report.growth_tables import get_scan_index
from regpipe.report.page import format_name, format_number
from regpipe.report.section import Section
from regpipe.report.tables import Row, parse_interval, parse_number

_COLORS = (FOREGROUND, VERMILION, SKY_BLUE, GREEN, ORANGE, PURPLE, BLUE, GRAY)


def build_growth_charts(section: Section, tables: Mapping[str, Sequence[Row]]) -> list[Chart]:
    """Those charts that have a curve of two points or more."""
    builder, growth = _ChartBuilder(section), tables.get("growth", ())
    charts = [
        builder.build_volume_chart(tables.get("volumes", ())),
        builder.build_change_chart(growth),
        builder.build_shift_chart(growth),
        builder.build_lesion_chart(tables.get("lesions", ())),
    ]
    return [chart for chart in charts if any(curve.points[1:] for curve in chart.curves)]


@dataclass(frozen=True)
class _ChartBuilder:
    section: Section

    def build_volume_chart(self, rows: Sequence[Row]) -> Chart:
        groups = _group_rows(rows, "compartment")
        curves = [
            Curve(format_name(name).capitalize(), color, self._list_points(group, "volume_ml"))
            for (name, group), color in zip(groups.items(), _COLORS, strict=False)
        ]
        return self._build_chart("volumes", "Tumor volume", "Volume (ml)", curves)

    def build_change_chart(self, rows: Sequence[Row]) -> Chart:
        """Regression is negated, so that the components sum to the total."""
        curves = [
            Curve("Tumor volume", FOREGROUND, self._list_changes(rows, "change_ml")),
            Curve("Expansion", GREEN, self._list_changes(rows, "expansion_ml")),
            Curve("Net infiltration", VERMILION, self._list_changes(rows, "net_infiltration_ml")),
            Curve("Infiltration", ORANGE, self._list_changes(rows, "infiltration_ml"), is_dashed=True),
            Curve("Regression", BLUE, self._list_changes(rows, "regression_ml", sign=-1), is_dashed=True),
        ]
        return self._build_chart("growth", "Pushed or invaded", "Change in volume (ml)", curves)

    def build_shift_chart(self, rows: Sequence[Row]) -> Chart:
        curves = [
            Curve(f"{near} to {far} mm from the tumor", color, self._list_changes(rows, f"shift_{near}_to_{far}_mm"))
            for (near, far), color in zip(BANDS_MM, (PURPLE, SKY_BLUE, BLUE), strict=True)
        ]
        midline = Curve("Midline, + to the right", FOREGROUND, self._list_changes(rows, "midline_shift_mm"))
        return self._build_chart("shifts", "Shift of tissue", "Shift (mm)", [*curves, midline])

    def build_lesion_chart(self, rows: Sequence[Row]) -> Chart:
        """The largest lesions of the whole tumor. A single one would repeat the volume chart."""
        groups = _group_rows((row for row in rows if row["compartment"] == WHOLE_TUMOR), "lesion")
        lesions = [(f"Lesion {number}", self._list_points(group, "volume_ml")) for number, group in groups.items()]
        lesions.sort(key=lambda lesion: -max(point.y for point in lesion[1]))
        curves = [Curve(name, color, points) for (name, points), color in zip(lesions, _COLORS, strict=False)]
        title = "Lesions" if len(lesions) == len(curves) else f"The largest {len(curves)} of {len(lesions)} lesions"
        return self._build_chart("lesions", title, "Volume (ml)", curves if curves[1:] else [])

    @cached_property
    def _has_dates(self) -> bool:
        return None not in self.section.days

    def _get_time(self, index: int) -> float:
        return (self.section.days[index] or 0) if self._has_dates else index + 1

    def _list_points(self, rows: Iterable[Row], column: str, sign: int = 1) -> list[Point]:
        return [
            Point(
                self._get_time(index := get_scan_index(row)),
                sign * value,
                f"{self.section.dated_labels[index]}: {format_number(sign * value)}",
                y_interval=parse_interval(row, column),
            )
            for row in rows
            if (value := parse_number(row, column)) is not None
        ]

    def _list_changes(self, rows: Iterable[Row], column: str, sign: int = 1) -> list[Point]:
        """From 0 at the reference session."""
        index, points = self.section.reference_index, self._list_points(rows, column, sign)
        return points and [Point(self._get_time(index), 0, self.section.dated_labels[index]), *points]

    def _build_chart(self, name: str, title: str, y_title: str, curves: Iterable[Curve]) -> Chart:
        x_title = "Days since the first scan" if self._has_dates else "Visit (dates are not known)"
        labels = [(self._get_time(index), label) for index, label in enumerate(self.section.labels)]
        return Chart(name, title, x_title, y_title, [curve for curve in curves if curve.points], labels)


def _group_rows(rows: Iterable[Row], column: str) -> dict[str, list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[row[column]].append(row)
    return groups
