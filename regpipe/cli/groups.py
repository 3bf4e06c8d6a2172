"""`regpipe groups`."""

from pathlib import Path
from typing import Annotated

import typer

from regpipe.cli import options
from regpipe.data.options import CohortOptions
from regpipe.errors import InputError


def list_groups(
    context: typer.Context,
    input: Annotated[Path, options.INPUT],
    out: Annotated[Path, typer.Option(dir_okay=False, help="The CSV file to write, with one row per member.")],
    surgeries: options.Surgeries = None,
    date_order: options.DateOrder = None,
    across_surgery: options.AcrossSurgery = False,
    group_size: options.GroupSize = None,
    recovery_days: options.RecoveryDays = None,
    min_span_days: options.MinSpanDays = None,
    max_span_days: options.MaxSpanDays = None,
) -> None:
    """List a cohort's groups, and why a scan is excluded.

    Opens no image.
    """
    from regpipe.data.grouping.groups import build_groups
    from regpipe.data.quality import log_issues
    from regpipe.io.groups import get_excluded_path, write_grouping
    from regpipe.io.outputs import check_output_file
    from regpipe.io.samplesheet import read_cohort, write_derived_tables

    rules = CohortOptions.from_values(context.params).rules
    if out.suffix.lower() != ".csv":
        raise InputError(f"--out: {out} must end in .csv")
    tables = write_derived_tables(input, out.parent, out.parent)
    if tables:
        typer.echo(
            f"Derived tables, to check and edit (existing ones are kept, and not read): {tables[0]}, {tables[1]}"
        )
    subjects, issues = read_cohort(input, surgeries, date_order)
    log_issues(issues)
    landmark_paths = (record.paths.get("landmarks") for subject in subjects for record in subject.records)
    input_paths = list(filter(None, (input, surgeries, *tables, *landmark_paths)))
    for path in (out, get_excluded_path(out)):
        check_output_file(path, input_paths)
    if input.is_dir() and out.name.startswith("sub-") and out.resolve().is_relative_to(input.resolve()):
        raise InputError(f"--out: {out} would be among the files of the dataset {input}")

    grouping = build_groups(subjects, rules)
    write_grouping(out, grouping)
    typer.echo("\n".join([*grouping.format_exclusions(), grouping.format_summary()]))
