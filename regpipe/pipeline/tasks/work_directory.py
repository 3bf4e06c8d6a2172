"""The layout of a task's work directory.

A task writes to out/results/, which mirrors the published directory, and to out/intermediate/, which only later tasks
read. Nextflow stages the `out` directories of earlier tasks under upstream/, and the job's files under inputs/.
"""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from shutil import copytree, rmtree

from regpipe.io.outputs import write_atomically
from regpipe.pipeline.jobs import Job, decode_json, encode_json

_OUT = Path("out")
RESULTS, INTERMEDIATE = _OUT / "results", _OUT / "intermediate"


def clear_outputs() -> None:
    """After a run was killed, Nextflow may restart a task in the same directory."""
    rmtree(_OUT, ignore_errors=True)


def get_staged_paths(job: Job) -> dict[str, Path]:
    """The job's files by name. Messages should name the user's path, but a container may see only Nextflow's link.

    Neither is resolved: the target of a git-annex link may lack the extension that gives the format.
    """
    return {
        name: Path(path) if Path(path).exists() else next(Path("inputs", str(number)).iterdir()).absolute()
        for number, (name, path) in enumerate(job.files.items(), 1)
    }


@contextmanager
def link_upstream_outputs() -> Iterator[None]:
    """Link the earlier tasks' files into `out`, so that relative paths between results stay valid when published."""

    def link_file(source: str, target: str) -> None:
        Path(target).symlink_to(os.path.abspath(source))  # noqa: PTH100

    RESULTS.mkdir(parents=True, exist_ok=True)
    for directory in _list_upstream_directories():
        copytree(directory, _OUT, copy_function=link_file, dirs_exist_ok=True)
    yield
    for path in [path for path in _OUT.rglob("*") if path.is_symlink()]:
        path.unlink()


def detach_outputs(name: str, paths: Iterable[Path]) -> None:
    """Move `paths` to out/`name`/, which has the layout of `out`. Nextflow decides whether to use it."""
    for path in paths:
        (target := _OUT / name / path.relative_to(_OUT)).parent.mkdir(parents=True, exist_ok=True)
        path.rename(target)


def write_task_output(name: str, output: object) -> Path:
    with write_atomically(path := INTERMEDIATE / f"{name}.json") as temporary_path:
        temporary_path.write_bytes(encode_json(output))
    return path


def has_task_output(name: str) -> bool:
    return (INTERMEDIATE / f"{name}.json").exists()


def read_task_output[Output](name: str, output_type: type[Output]) -> Output:
    """Read an output of this task, or of an earlier one within `link_upstream_outputs`."""
    return decode_json((INTERMEDIATE / f"{name}.json").read_bytes(), output_type)


def read_upstream_outputs[Output](kind: str, output_type: type[Output]) -> Iterator[tuple[Output, Path]]:
    """The outputs named <kind>.json or <kind>/*.json, each with its task's intermediate/. No file is linked."""
    for directory in (upstream / INTERMEDIATE.name for upstream in _list_upstream_directories()):
        for path in (*directory.glob(f"{kind}.json"), *directory.glob(f"{kind}/*.json")):
            yield decode_json(path.read_bytes(), output_type), directory


def list_upstream_results(pattern: str) -> list[str]:
    """The POSIX paths, within the published directory, of the earlier tasks' results that match a glob."""
    directories = (upstream / RESULTS.name for upstream in _list_upstream_directories())
    return sorted(path.relative_to(root).as_posix() for root in directories for path in root.glob(pattern))


def _list_upstream_directories() -> list[Path]:
    """In the order in which Nextflow was given them."""
    return sorted(Path("upstream").glob("*"), key=lambda path: int(path.name))
