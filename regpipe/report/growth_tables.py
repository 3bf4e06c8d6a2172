"""The tables of a subject's page. Each has few enough columns for a printed page."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from regpipe.data.label_schemes import WHOLE_TUMOR
from regpipe.growth.shift import BANDS_MM
from regpipe.growth.study.tables import TABLE_COLUMNS
from regpipe.growth.table import GROWTH_COLUMNS, build_growth_rows
from regpipe.report.page import format_name
from regpipe.report.section import Section
from regpipe.report.tables import Cell, Row, Table, build_cell, parse_flags

type Columns = Mapping[str, tuple[str, str | None]]
"""By column of a CSV file: its heading, and its unit; None for a column of text."""

_SPLIT: Columns = {
    "tumor_ml": ("Tumor", "ml"),
    "change_ml": ("Change", "ml"),
    "expansion_ml": ("Expansion", "ml"),
    "net_infiltration_ml": ("Net infiltration", "ml"),
    "infiltration_ml": ("Infiltration", "ml"),
    "regression_ml": ("Regression", "ml"),
}
_MASS_EFFECT: Columns = {
    "midline_shift_mm": ("Midline shift", "mm"),
    **{f"shift_{near}_to_{far}_mm": (f"Shift at {near}\N{EN DASH}{far} mm", "mm") for near, far in BANDS_MM},
    "displaced_ml": ("Tissue displaced", "ml"),
    "swelling_ml": ("Swelling", "ml"),
    "csf_change_ml": ("CSF change", "ml"),
}
_COMPARTMENT: Columns = {"compartment": ("Compartment", None)}
_STUDY_TABLES: dict[str, tuple[str, Columns]] = {
    "response": (
        "Response, by RANO 2.0's volume thresholds: for research only",
        {
            "volume_ml": ("Volume", "ml"),
            "baseline_change_percent": ("From baseline", "%"),
            "nadir_change_percent": ("From nadir", "%"),
            "doubling_time_days": ("Doubling time", "days"),
            "diametric_velocity_mm_per_year": ("Diametric velocity", "mm/year"),
            "rano_category_research_use": ("Category", None),
        },
    ),
    "lesions": (
        "Lesions",
        {
            "lesion": ("Lesion", None),
            "event": ("Event", None),
            "volume_ml": ("Volume", "ml"),
            "change_ml": ("Change", "ml"),
            "distance_mm": ("From the first tumor", "mm"),
        },
    ),
    "recurrence": (
        "Recurrence",
        {
            "map": ("Map", None),
            "volume_ml": ("Volume", "ml"),
            "new_ml": ("New", "ml"),
            "new_inside_fraction": ("New inside the field", "fraction"),
            "recurrence_class": ("Class", None),
        },
    ),
    "regions": (
        "Regions",
        {
            "map": ("Map", None),
            "region": ("Region", None),
            "volume_ml": ("Volume", "ml"),
            "new_ml": ("New", "ml"),
            "infiltration_ml": ("Infiltration", "ml"),
        },
    ),
}


def read_section_tables(section: Section) -> dict[str, list[Row]]:
    """The rows of each of the section's CSV files that has any, by its name."""
    columns = TABLE_COLUMNS | {"growth": GROWTH_COLUMNS}
    tables = {"growth": build_growth_rows(section.registration, section.growths)} | section.tables
    return {name: [dict(zip(columns[name], row, strict=True)) for row in rows] for name, rows in tables.items() if rows}


def get_scan_index(row: Row) -> int:
    """The index of the session that a row describes; for growth, the later one."""
    return int(row.get("scan") or row["later_scan"]) - 1


def build_tables(section: Section, tables: Mapping[str, Sequence[Row]]) -> Iterator[Table]:
    if "volumes" in tables:
        yield _build_volume_table(section, tables["volumes"])
    reference = section.dated_labels[section.reference_index]
    if "growth" in tables:
        yield _build_table(section, "growth", f"Growth since {reference}", _SPLIT, tables["growth"])
        yield _build_table(section, "growth", f"Mass effect since {reference}", _MASS_EFFECT, tables["growth"])
    if len(rows := tables.get("growth_consecutive", ())) > 1:
        yield _build_table(section, "growth_consecutive", "Growth since the previous tumor mask", _SPLIT, rows)
    for name, (title, columns) in _STUDY_TABLES.items():
        if rows := tables.get(name, ()):
            has_compartments = any(row["compartment"] != WHOLE_TUMOR for row in rows)
            yield _build_table(section, name, title, {**_COMPARTMENT, **columns} if has_compartments else columns, rows)


def _build_volume_table(section: Section, rows: Sequence[Row]) -> Table:
    """One row per session, and one column per compartment."""
    sessions: defaultdict[str, dict[str, Row]] = defaultdict(dict)
    for row in rows:
        sessions[row["scan"]][row["compartment"]] = row
    compartments = dict.fromkeys(row["compartment"] for row in rows)
    cells = [
        [
            _build_header(section, session[WHOLE_TUMOR]),
            *(build_cell(session.get(name, {"flags": ""}), "volume_ml") for name in compartments),
        ]
        for session in sessions.values()
    ]
    return Table("volumes", "Volumes", [(format_name(name).capitalize(), "ml") for name in compartments], cells)


def _build_table(section: Section, name: str, title: str, columns: Columns, rows: Sequence[Row]) -> Table:
    """Columns with neither a value nor a flag are omitted."""

    def build_column(column: str, unit: str | None) -> list[Cell]:
        if unit is None:
            return [Cell(format_name(row[column])) for row in rows]
        return [build_cell(row, column, decimals=2 if unit == "fraction" else 1) for row in rows]

    headings, cells = [], [[_build_header(section, row) for row in rows]]
    for column, (heading, unit) in columns.items():
        column_cells = build_column(column, unit)
        if any(row.get(column) for row in rows) or any(cell.flags for cell in column_cells):
            headings.append((heading, unit or ""))
            cells.append(column_cells)
    return Table(name, title, headings, list(map(list, zip(*cells, strict=True))))


def _build_header(section: Section, row: Row) -> Cell:
    return Cell(section.dated_labels[get_scan_index(row)], flags=parse_flags(row))
