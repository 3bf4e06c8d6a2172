"""SURVEY and PLAN: validate the options, the tables and their files, and write the jobs."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict, fields
from functools import partial
from hashlib import sha256
from pathlib import Path
from typing import get_origin

import msgspec

from regpipe.core.version import check_source_digest
from regpipe.data.cohort import MAP_COLUMNS
from regpipe.data.grouping.groups import Grouping, build_validated_groups
from regpipe.data.options import CohortOptions, split_list
from regpipe.data.quality import QualityIssue, log_issues
from regpipe.errors import InputError
from regpipe.io.dataset_description import write_dataset_description
from regpipe.io.groups import write_grouping
from regpipe.io.samplesheet import read_cohort, write_derived_tables
from regpipe.pipeline.jobs import PlanJob, SurveyJob, construct_path, encode_json
from regpipe.pipeline.planning.corrections import match_corrections
from regpipe.pipeline.planning.networks import write_splits
from regpipe.pipeline.planning.plan import build_plan
from regpipe.pipeline.planning.staging import find_publishing_conflict, find_staging_error
from regpipe.pipeline.redaction import redact_issues
from regpipe.pipeline.tasks.work_directory import INTERMEDIATE, RESULTS, write_task_output
from regpipe.training.config import TrainingConfig


def list_input_files(job: SurveyJob) -> None:
    """List the files that the samplesheet names, for Nextflow to look up. `write_plan` reports any error.

    A collection's tables are written here, so that they are published even if PLAN rejects it.
    """
    check_source_digest(job.source_digest)
    paths: list[Path] = []
    tables, digest = [], None
    with suppress(InputError):
        options = parse_options(job.options)
        assert options.input
        tables = write_derived_tables(options.input, INTERMEDIATE, Path(job.options.get("outdir", "")))
        cohort = read_cohort(options.input, options.surgeries, options.date_order, paths.append)
        digest = sha256(encode_json(cohort)).hexdigest()
    names = [table.name for table in tables]
    write_task_output("survey", {"paths": sorted(set(map(str, paths))), "tables": names, "digest": digest})


def write_plan(job: PlanJob, options: CohortOptions, config: TrainingConfig | None) -> str:
    """Write the plan, the groups and the dataset's description. Returns a summary of the groups."""
    assert options.input
    for path in filter(None, (options.input, options.surgeries, options.atlas, *(options.weights if config else ()))):
        if cause := find_publishing_conflict(job.outdir, path):
            raise InputError(f"{path}: {cause}")
    if options.atlas:
        from regpipe.io.maps import read_atlas  # planning otherwise imports no image library

        read_atlas(options.atlas)
    rules = options.rules
    subjects, issues = read_cohort(
        options.input, options.surgeries, options.date_order, partial(find_staging_error, job)
    )
    log_issues(issues)
    grouping = build_validated_groups(subjects, rules)
    issues += (map_issues := list(_list_unused_maps(grouping)))
    log_issues(map_issues)
    table_names = {str(path): path.name for path in (options.input, options.surgeries) if path}
    published_issues = redact_issues(issues, table_names)
    corrections = match_corrections(job.corrections, subjects)
    plan = build_plan(job, options, config, subjects, grouping, corrections, published_issues)
    write_task_output("plan", plan)

    settings = job.options | asdict(options) | asdict(rules) | {"recipe": config and asdict(config)}
    write_dataset_description(RESULTS, [subject.identifier for subject in subjects], settings)
    if config:
        write_splits(RESULTS / "split.csv", {p.job.subject: p.split for p in plan.subjects if p.split})
    write_grouping(RESULTS / "groups.csv", grouping)
    return grouping.format_summary()


def _list_unused_maps(grouping: Grouping) -> Iterator[QualityIssue]:
    for record, reason in grouping.excluded.items():
        for column in filter(record.paths.__contains__, MAP_COLUMNS):
            cause = f"the {column} map is not used, as its session is excluded: {reason}"
            yield QualityIssue("input", f"subject {record.subject!r}, session {record.session!r}: {cause}")


def parse_options(texts: Mapping[str, str]) -> CohortOptions:
    """Convert the options that Nextflow was given. Those that only Nextflow reads are ignored."""
    lists = {field.name for field in fields(CohortOptions) if get_origin(field.type) is tuple}
    values = {name: split_list(text) if name in lists else text for name, text in texts.items() if text}
    try:
        return msgspec.convert(values, CohortOptions, strict=False, dec_hook=construct_path)
    except msgspec.ValidationError as error:
        if not (match := re.search(r" - at `\$\.(\w+)", str(error))):  # `CohortOptions` raised it
            raise InputError(str(error)) from None
        raise InputError(f"--{match[1]}: {texts[match[1]]!r} is not a valid value; --help lists the options") from None
