"""Separate Python environments for the tools that cannot share regpipe's. None contains regpipe."""

import os
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path

from regpipe.errors import InputError

TOOLS_VARIABLE = "REGPIPE_TOOLS_DIR"


def get_tools_directory() -> Path:
    """$REGPIPE_TOOLS_DIR, or else regpipe/tools in the user's data directory."""
    if not (override := os.environ.get(TOOLS_VARIABLE)):
        return Path(os.environ.get("XDG_DATA_HOME") or "~/.local/share", "regpipe", "tools").expanduser()
    directory = Path(override).expanduser()
    if not directory.is_absolute():  # each pipeline task has its own working directory
        raise InputError(f"{TOOLS_VARIABLE}: {override!r} is not an absolute path")
    return directory


@dataclass(frozen=True)
class ToolEnvironment:
    """The packages in requirements/`name`.lock, which have builds for `python_versions` (in order of preference)."""

    name: str
    python_versions: tuple[str, ...]

    @property
    def lock_path(self) -> Path:
        return Path(__file__).parent / "requirements" / f"{self.name}.lock"

    @property
    def directory(self) -> Path:
        """Named by the lock file's checksum, so that each regpipe version finds the packages it was tested with."""
        return get_tools_directory() / f"{self.name}-{sha256(self.lock_path.read_bytes()).hexdigest()[:12]}"

    @property
    def venv_directory(self) -> Path:
        return self.directory / "venv"

    @property
    def python_path(self) -> Path:
        return self.venv_directory / "bin" / "python"

    @property
    def marker_path(self) -> Path:
        """The file that an installation creates last."""
        return self.directory / "installed"

    @property
    def is_installed(self) -> bool:
        """False also if the base interpreter, to which `python_path` links, has been removed."""
        return self.marker_path.exists() and self.python_path.exists()


ENVIRONMENTS = {
    environment.name: environment
    for environment in (
        ToolEnvironment("ants", ("3.13", "3.12")),
        ToolEnvironment("hd-glio", ("3.14", "3.13", "3.12")),
        ToolEnvironment("segmenters", ("3.14", "3.13", "3.12")),
    )
}
