"""A subject's page."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from regpipe.comparison.metrics.definitions import STSR_REMARK, Measure
from regpipe.data.cohort import Date
from regpipe.data.contrasts import CONTRAST_NAMES
from regpipe.growth.flags import INVALIDATED_FIGURES
from regpipe.growth.shift import DISPLACED_MM
from regpipe.report.growth_charts import build_growth_charts
from regpipe.report.growth_tables import build_tables, read_section_tables
from regpipe.report.overview import VISIBLE_MARGIN_MM
from regpipe.report.page import write_page
from regpipe.report.section import Section
from regpipe.report.tables import Cell, Row, build_cell, parse_flags
from regpipe.report.viewer import build_viewer_data, compute_voxel_limit

_SCRIPT_NAMES = ("layers.js", "outlines.js", "series.js", "viewer.js", "subject.js")
_SUMMARY_COLUMNS = ("change_ml", "expansion_ml", "net_infiltration_ml", "midline_shift_mm")


def write_subject_page(
    path: Path,
    title: str,
    sections: Sequence[Section],
    *,
    parent_pages: Sequence[tuple[str, str]] = (),
    notes: Sequence[str] = (),
    first_date: Date | None = None,
) -> None:
    """`parent_pages` are the name and the relative POSIX path of each page above this one. `notes` are shown first.

    Dates are shown as days since `first_date`, which defaults to the earliest in `sections`.
    """
    dates = [scan.session.date for section in sections for scan in section.registration.scans]
    first_date, voxel_limit = first_date or min(filter(None, dates), default=None), compute_voxel_limit(sections)
    views = [_build_view(replace(section, first_date=first_date), voxel_limit) for section in sections]
    write_page(path, "subject", _SCRIPT_NAMES, views=views, heading=title, parent_pages=parent_pages, notes=notes)


def _build_view(section: Section, voxel_limit: float) -> dict[str, Any]:
    """The template's context for one section."""
    viewer, tables = build_viewer_data(section, voxel_limit), read_section_tables(section)
    growths = [pair for pair in zip(section.growths, tables.get("growth", ()), strict=True) if pair[0].has_masks]
    layers = [name for session in viewer["sessions"] for kind in ("images", "masks", "maps") for name in session[kind]]
    return {
        "section": section,
        "latest_growth": growths[-1][0] if growths else None,
        "summary": _build_summary(growths[-1][1]) if growths else {},
        "charts": build_growth_charts(section, tables),
        "tables": list(build_tables(section, tables)),
        "flag_issues": [
            i for i in (*section.registration.issues, *section.growth_issues) if i.check in INVALIDATED_FIGURES
        ],
        "displaced_mm": DISPLACED_MM,
        "viewer": viewer,
        "layers": set(layers),
        "contrasts": {name: CONTRAST_NAMES[name] for name in layers if name in CONTRAST_NAMES},
        "metrics": {Measure(row.metric, row.label or "").name: row.value for row in section.metrics if not row.scan},
        "stsr_remark": STSR_REMARK,
        "visible_margin_mm": VISIBLE_MARGIN_MM,
    }


def _build_summary(row: Row) -> Mapping[str, Cell]:
    """The main figures, each also with the flags that cast doubt on the whole row."""
    doubts = tuple(flag for flag in parse_flags(row) if not INVALIDATED_FIGURES[flag])
    cells = {column: build_cell(row, column) for column in _SUMMARY_COLUMNS}
    return {column: cell._replace(flags=cell.flags + doubts) for column, cell in cells.items()}
