"""Atomic writes that never replace an input, or a file that regpipe did not write."""

import ctypes
import json
import os
import re
import shutil
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from uuid import uuid4

from regpipe.errors import InputError
from regpipe.io.locking import hold_lock

_LOCK_NAME, _RUN_LOCK_NAME = ".regpipe-lock", ".regpipe-run-lock"
_TRANSACTION_NAME = ".regpipe-transaction"  # contains new/, old/ and, once new/ is complete, the journal
_JOURNAL_NAME, _JOURNAL_FORMAT = "journal.json", 1
_DRAFT_NAME = re.compile(r"\.draft-[a-z0-9_]{8}")  # the temporary directory of 0.1.0, with mode 700
_TEMPORARY_PREFIX = re.compile(r"\.[0-9a-f]{8}-")
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


@dataclass(frozen=True)
class OutputDirectory:
    """A directory that receives a command's outputs.

    Attributes:
        protected_inputs: Files that are never replaced or deleted.
        owned_names: The files that may be replaced, such as those that an earlier run's manifest lists.
    """

    path: Path
    protected_inputs: Collection[Path] = ()
    owned_names: Collection[str] = ()

    def check(self, names: Iterable[str] = ()) -> None:
        """Raise an InputError unless files with these `names` can be written without loss. Nothing is created."""
        nearest = next(path for path in (self.path, *self.path.absolute().parents) if os.path.lexists(path))
        if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
            raise InputError(f"{nearest}: is not a writable directory")
        if names := list(names):
            journal = _read_journal(self.path)
            self._check_names(names, {*self.read_owned_names(), *journal["old"], *journal["new"]})

    def read_owned_names(self) -> Collection[str]:
        """`write` calls this under its lock, so a subclass that reads a manifest here sees a concurrent run's."""
        return self.owned_names

    def _check_names(self, names: Iterable[str], owned_names: Collection[str]) -> None:
        directory = self.path.resolve()  # new/.. refers to existing files once new is created
        for name in names:
            if self._is_input(path := directory / name):
                cause = "is an input"
            elif os.path.lexists(path) and (name not in owned_names or path.is_dir()):
                cause = "is not an output of this command"
            else:
                continue
            raise InputError(f"{self.path / name}: {cause}, and would be overwritten; choose another output path")

    def create(self) -> None:
        self.check()
        self.path.mkdir(parents=True, exist_ok=True)

    @contextmanager
    def reserve(self) -> Iterator[None]:
        """Reject other runs during a block that writes in steps. A new directory that stays empty is deleted."""
        missing = [path for path in (self.path, *self.path.parents) if not os.path.lexists(path)]
        self.create()
        try:
            with hold_lock(self.path / _RUN_LOCK_NAME, wait=False):
                yield
        finally:
            for path in missing:
                with suppress(OSError):
                    path.rmdir()

    @contextmanager
    def write(self, manifest_name: str) -> Iterator[Path]:
        """Yield a temporary directory whose files replace all owned files if the block succeeds.

        The file `manifest_name` marks the set as complete, so it leaves first and arrives last. Runs into one
        directory wait for each other, and each first completes the commit of a run that was killed.
        """
        self.create()
        directory = self.path.resolve()
        new_directory = directory / _TRANSACTION_NAME / "new"
        with _report_errors_as(self.path, new_directory), hold_lock(directory / _LOCK_NAME):
            owned_names, journal = set(self.read_owned_names()), _read_journal(directory)
            if manifest_name in journal["new"]:  # other sets may share the directory
                owned_names.update(journal["new"])
            _finish_transaction(directory)
            _remove_leftovers(directory)
            try:
                new_directory.mkdir(parents=True)
                yield new_directory
                new_names = sorted((path.name for path in new_directory.iterdir()), key=manifest_name.__eq__)
                self._check_names(new_names, owned_names)
                owned_paths = [path for path in directory.iterdir() if path.name in owned_names]
                old_names = [path.name for path in owned_paths if not path.is_dir() and not self._is_input(path)]
                journal = {"old": sorted(old_names, key=manifest_name.__ne__), "new": new_names}
                write_metadata(new_directory.with_name(_JOURNAL_NAME), _JOURNAL_FORMAT, journal)
                with _substitute_snapshot(directory, old_names) as current_directory:
                    _finish_transaction(current_directory)
            finally:
                _finish_transaction(directory)

    def _is_input(self, path: Path) -> bool:
        return path.exists() and any(
            os.access(other, os.F_OK) and path.samefile(other) for other in self.protected_inputs
        )


def _read_journal(directory: Path) -> dict[str, list[str]]:
    """The "old" and "new" file names of a commit in progress, each in the order in which they move."""
    try:
        journal = read_metadata(directory / _TRANSACTION_NAME / _JOURNAL_NAME, _JOURNAL_FORMAT)
    except FileNotFoundError:
        return {"old": [], "new": []}
    return {key: [Path(name).name for name in journal[key]] for key in ("old", "new")}


def _finish_transaction(directory: Path) -> None:
    """Commit a transaction that has a journal, and discard any other. It can be repeated after a kill at any step."""
    transaction, journal = directory / _TRANSACTION_NAME, _read_journal(directory)
    if journal["new"]:
        (transaction / "old").mkdir(exist_ok=True)
        moves = [(directory / name, transaction / "old" / name) for name in journal["old"]]
        moves += [(transaction / "new" / name, directory / name) for name in journal["new"]]
        for source, target in moves:
            if os.path.lexists(source) and not os.path.lexists(target):
                source.replace(target)
            elif os.path.lexists(source) and target.parent == directory:
                raise InputError(f"{target}: is not an output of this command, and would be overwritten; move it away")
        (transaction / _JOURNAL_NAME).unlink()
    shutil.rmtree(transaction, ignore_errors=True)


def _remove_leftovers(directory: Path) -> None:
    drafts = (path for path in directory.glob(".draft-*") if _DRAFT_NAME.fullmatch(path.name))
    for path in (_get_snapshot_path(directory), *(path for path in drafts if path.lstat().st_mode & 0o777 == 0o700)):
        shutil.rmtree(path, ignore_errors=True)


@contextmanager
def _substitute_snapshot(directory: Path, old_names: Collection[str]) -> Iterator[Path]:
    """Atomically exchange `directory` with one that links the new files, and yield its path during the block.

    It is exchanged back afterwards, since shells, mounts and ACLs refer to its inode. It stays in place if it is the
    current directory, has other files, or cannot be exchanged: a mount point, a read-only parent, NFS or macOS.
    """
    snapshot, is_exchanged = _get_snapshot_path(directory), False
    has_other_files = {path.name for path in directory.iterdir()} - {*old_names, _LOCK_NAME, _TRANSACTION_NAME}
    with suppress(OSError):
        if not has_other_files and not directory.samefile(os.curdir):
            snapshot.mkdir()
            shutil.copystat(directory, snapshot)
            for path in (directory / _LOCK_NAME, *(directory / _TRANSACTION_NAME / "new").iterdir()):
                (snapshot / path.name).hardlink_to(path)
            is_exchanged = _exchange_paths(directory, snapshot)
    try:
        yield snapshot if is_exchanged else directory
    finally:
        if is_exchanged:
            _exchange_paths(directory, snapshot)
        shutil.rmtree(snapshot, ignore_errors=True)


def _get_snapshot_path(directory: Path) -> Path:
    return directory.parent / f".{directory.name}.regpipe-snapshot"


def _exchange_paths(first: Path, second: Path) -> bool:
    """Returns whether the system supports it."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    return rename is not None and rename(_AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _RENAME_EXCHANGE) == 0


@contextmanager
def _report_errors_as(path: Path, temporary_path: Path) -> Iterator[None]:
    """Make an OSError name the output `path` in place of `temporary_path`. That of a failed write() names no file."""
    try:
        yield
    except OSError as error:
        name = os.fsdecode(error.filename) if isinstance(error.filename, str | os.PathLike) else str(temporary_path)
        if Path(name).is_relative_to(temporary_path):
            error.strerror = error.strerror or str(error)
            error.filename = str(path / Path(name).relative_to(temporary_path))
        elif name.endswith(_LOCK_NAME) or _TRANSACTION_NAME in Path(name).parts[-2:]:
            error.filename = str(path)
        raise


def check_output_file(path: Path, protected_inputs: Collection[Path] = ()) -> None:
    """`OutputDirectory.check` for a file that the user named, which may therefore be replaced."""
    OutputDirectory(path.parent, protected_inputs, [path.name]).check([path.name])


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` if the block succeeds. Those of killed runs are deleted."""
    OutputDirectory(path.parent).create()
    temporary_path = path.with_name(f".{uuid4().hex[:8]}-{path.name}")
    with _report_errors_as(path, temporary_path), hold_lock(path.with_name(f".{path.name}{_LOCK_NAME}")):
        for name in os.listdir(path.parent):  # noqa: PTH208
            if name.endswith(path.name) and _TEMPORARY_PREFIX.fullmatch(name.removesuffix(path.name)):
                path.with_name(name).unlink(missing_ok=True)
        try:
            yield temporary_path
            temporary_path.replace(path)
        finally:
            temporary_path.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8", errors="replace")  # file names need not be valid Unicode


def write_metadata(path: Path, version: int, metadata: dict[str, Any]) -> None:
    """Write a JSON file that starts with its format `version`. Arrays become lists."""
    write_text(path, json.dumps({"format": version, **metadata}, indent=2, default=lambda array: array.tolist()) + "\n")


def read_metadata(path: Path, version: int) -> dict[str, Any]:
    try:
        metadata = json.loads(path.read_text())
        stored_version = metadata["format"]
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{path}: is damaged, or was not written by regpipe") from None
    if stored_version != version:
        raise InputError(f"{path}: has format {stored_version}, but this regpipe reads format {version}")
    return metadata
