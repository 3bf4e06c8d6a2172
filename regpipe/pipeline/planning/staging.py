"""Whether tasks can read a cohort's files, and whether publishing would overwrite any."""

import re
from pathlib import Path

from regpipe.io.samplesheet import describe_access_error
from regpipe.pipeline.jobs import PlanJob

# Nextflow links a task's inputs from a shell script, and does not escape these characters.
_UNSTAGEABLE = re.compile(r"[$*?\[\]{}\x00-\x1f]")
_PUBLISHED = re.compile(
    r"(sub-\w+|comparison|study|training|pipeline_info)/.*|(groups|groups_left_out|split|metrics|growth)\.csv"
    r"|(quality|failed)\.csv|participants\.tsv|dataset_description\.json"
)


def find_staging_error(job: PlanJob, path: Path) -> str | None:
    """Why Nextflow cannot stage a file that the samplesheet names, if it cannot."""
    real_path = job.real_paths[str(path)]
    if match := _UNSTAGEABLE.search(f"{path}{real_path}"):
        return f"Nextflow cannot take a path with {match[0]!r} in it"
    return find_publishing_conflict(job.outdir, Path(real_path)) if real_path else describe_access_error(path)


def find_publishing_conflict(output_directory: Path, path: Path) -> str | None:
    """An error message if publishing could replace `path`. Both arguments are real paths."""
    if path.is_relative_to(output_directory) and _PUBLISHED.fullmatch(path.relative_to(output_directory).as_posix()):
        return "lies among the results, and could be overwritten; move it, or choose another --outdir"
    return None
