"""An exclusive lock between processes and threads that write the same output."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from regpipe.errors import InputError


@contextmanager
def hold_lock(path: Path, *, wait: bool = True) -> Iterator[None]:
    """Wait for the lock file `path`, and delete it after the block. The lock ends with its process.

    It is a regular file, because NFS and Lustre share no lock on a directory between hosts.

    Raises:
        InputError: Without `wait`, if the lock is held.
    """
    while True:
        with path.open("ab") as file:
            with suppress(OSError):  # a mount without locks, such as Lustre's noflock, must remain writable
                try:
                    fcntl.flock(file, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    raise InputError(f"{path.parent}: another run is writing to it; wait for that to end") from None
            try:
                if not os.path.samestat(os.fstat(file.fileno()), path.stat()):
                    continue
            except FileNotFoundError:  # the previous holder deleted it
                continue
            try:
                yield
            finally:
                path.unlink(missing_ok=True)
            return
