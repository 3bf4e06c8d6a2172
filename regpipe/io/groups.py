"""groups.csv, and the table of excluded sessions beside it."""

from pathlib import Path

from regpipe.data.grouping.groups import Grouping
from regpipe.io.outputs import OutputDirectory
from regpipe.io.tables import has_header, write_table

_MEMBER_COLUMNS = ("group", "subject", "session", "date")
_EXCLUDED_COLUMNS = ("subject", "session", "date", "reason")


def write_grouping(path: Path, grouping: Grouping) -> None:
    """Write one row per group member to `path`, and the excluded sessions to `get_excluded_path(path)`."""
    members = (
        (group.name, record.subject, record.session, record.date)
        for group in grouping.groups
        for record in group.records
    )
    excluded = ((record.subject, record.session, record.date, reason) for record, reason in grouping.excluded.items())
    excluded_path = get_excluded_path(path)
    tables = {path: _MEMBER_COLUMNS, excluded_path: _EXCLUDED_COLUMNS}
    owned_names = [table.name for table, columns in tables.items() if has_header(table, columns)]
    with OutputDirectory(path.parent, owned_names=owned_names).write(path.name) as temporary_directory:
        write_table(temporary_directory / path.name, _MEMBER_COLUMNS, members)
        write_table(temporary_directory / excluded_path.name, _EXCLUDED_COLUMNS, excluded)


def get_excluded_path(groups_path: Path) -> Path:
    return groups_path.with_name(f"{groups_path.stem}_left_out.csv")
