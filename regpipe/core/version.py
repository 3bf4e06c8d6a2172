"""The package's version, which nextflow.config and CITATION.cff repeat, and the digest of its source."""

from functools import cache
from hashlib import sha256
from pathlib import Path

from regpipe.errors import InputError

__version__ = "0.2.0"

_SOURCE_SUFFIXES = (".py", ".css", ".html", ".js", ".lock", ".safetensors")


@cache
def compute_source_digest(package: Path = Path(__file__).parents[1]) -> str:
    """A key for cached work, equal for a checkout, its wheel and its containers. modules/tasks.nf computes it too."""
    paths = (path for path in package.rglob("[!.]*") if path.suffix in _SOURCE_SUFFIXES)
    digest = sha256()
    for name in sorted(path.relative_to(package).as_posix() for path in paths):
        digest.update(f"{name}\n".encode() + (package / name).read_bytes())
    return digest.hexdigest()


def check_source_digest(pipeline_digest: str | None) -> None:
    """Reject a task whose outputs Nextflow would cache under the digest of other code."""
    if pipeline_digest not in (None, compute_source_digest()):
        raise InputError(
            f"{Path(__file__).parents[1]}: its source differs from that of the pipeline's regpipe; "
            "reinstall regpipe from the pipeline's checkout, or run containers/build again"
        )
