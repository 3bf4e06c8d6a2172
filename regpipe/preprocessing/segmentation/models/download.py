"""Downloading the published weights: resumable, verified and atomic."""

import zipfile
from http import HTTPStatus
from http.client import HTTPException
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.error import HTTPError
from urllib.parse import urlsplit
from urllib.request import Request, urlopen

from regpipe.core.progress import report_progress
from regpipe.core.version import __version__
from regpipe.errors import InputError, ToolError
from regpipe.io.outputs import OutputDirectory
from regpipe.preprocessing.segmentation.models.published import PublishedModel
from regpipe.preprocessing.segmentation.models.weights import (
    MANIFEST_NAME,
    compute_checksum,
    compute_file_digest,
    read_manifest,
    write_manifest,
)

MAX_BYTES = 4 * 2**30
_CHUNK_BYTES = 2**16
_TIMEOUT_S = 60
_MAX_STALLED_ATTEMPTS = 3


def fetch_model(model: PublishedModel, models_directory: Path, source: str | None = None) -> bool:
    """Install `model` under `models_directory`, and return False if it was intact already.

    `source` is a URL or a local directory that holds the archive. It defaults to the model's Zenodo record.
    """
    directory = models_directory / model.name
    if _is_intact(model, directory):
        return False
    is_occupied = directory.exists() and (directory.is_file() or any(directory.iterdir()))
    if is_occupied and not (directory / MANIFEST_NAME).exists():
        raise InputError(f"{directory}: was not written by regpipe fetch-models, so it is not replaced; move it first")
    OutputDirectory(models_directory).create()
    source = source or f"{model.record_url}/files"
    if urlsplit(source).scheme not in ("http", "https"):
        _install_archive(model, Path(source) / model.archive, directory)
        return True
    partial_path = models_directory / f"{model.archive}.part"
    _download_with_retries(f"{source.rstrip('/')}/{model.archive}", partial_path, f"Fetching {model.title}")
    try:
        _install_archive(model, partial_path, directory)
    except InputError as error:
        partial_path.unlink()
        raise ToolError(f"{error}. The download was discarded; run the command again.") from None
    partial_path.unlink()
    return True


def _is_intact(model: PublishedModel, directory: Path) -> bool:
    try:
        model.check_directory(directory)
        names = list(read_manifest(directory))
        compute_checksum(directory, names)
    except InputError:
        return False
    return bool(names)


def _download_with_retries(url: str, partial_path: Path, stage: str) -> None:
    """Retry while the download makes progress. After a failure, `partial_path` is kept for the next run."""
    partial_path.touch()
    max_size, stalled_count = partial_path.stat().st_size, 0
    while True:
        try:
            return _resume_download(url, partial_path, stage)
        except (OSError, HTTPException) as error:
            size = partial_path.stat().st_size
            max_size, stalled_count = max(max_size, size), 0 if size > max_size else stalled_count + 1
            if stalled_count == _MAX_STALLED_ATTEMPTS:
                if not size:
                    partial_path.unlink()
                raise ToolError(f"{url}: could not be fetched ({error}); run the command again to resume") from None


def _resume_download(url: str, partial_path: Path, stage: str) -> None:
    size = partial_path.stat().st_size
    headers = {"User-Agent": f"regpipe/{__version__}"} | ({"Range": f"bytes={size}-"} if size else {})
    try:
        response = urlopen(Request(url, headers=headers), timeout=_TIMEOUT_S)
    except HTTPError as error:
        if error.code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:  # the file is complete
            return
        raise
    size = size if response.status == HTTPStatus.PARTIAL_CONTENT else 0
    total_size = None if response.length is None else size + response.length
    report_progress(stage, 0, total_size)
    with response, partial_path.open("ab" if size else "wb") as file:
        while (total_size or size) <= MAX_BYTES and (chunk := response.read(_CHUNK_BYTES)):
            size += file.write(chunk)
            report_progress(stage, size, total_size)
    if (total_size or size) > MAX_BYTES:
        partial_path.unlink()
        raise ToolError(f"{url}: exceeds the limit of {MAX_BYTES:,} bytes")
    if total_size and size < total_size:
        raise ConnectionError(f"the connection closed after {size:,} of {total_size:,} bytes")


def _install_archive(model: PublishedModel, archive: Path, directory: Path) -> None:
    if not archive.is_file():
        raise InputError(f"{archive}: no such file")
    if (md5 := compute_file_digest(archive, "md5")) != model.md5:
        raise InputError(f"{archive}: has the MD5 {md5}, but {model.title}'s archive has {model.md5}")
    with TemporaryDirectory(prefix=".draft-", dir=directory.parent) as temporary_directory:
        extracted = Path(temporary_directory) / "new"
        _extract_archive(archive, extracted)
        if missing := [name for name in model.files if not (extracted / name).is_file()]:
            raise InputError(f"{archive}: does not contain {missing[0]}")
        write_manifest(extracted, {"record": model.record_url, "archive": model.archive, "md5": model.md5})
        if directory.exists():
            directory.rename(extracted.with_name("old"))
        extracted.rename(directory)


def _extract_archive(archive: Path, directory: Path) -> None:
    """Members become plain files inside `directory`, never links. Reading them checks their CRCs."""
    try:
        with zipfile.ZipFile(archive) as zip_file:
            if sum(member.file_size for member in zip_file.infolist()) > MAX_BYTES:
                raise InputError(f"{archive}: unpacks to more than the limit of {MAX_BYTES:,} bytes")
            if unsafe := [name for name in zip_file.namelist() if name.startswith("/") or ".." in name.split("/")]:
                raise InputError(f"{archive}: its member {unsafe[0]!r} has a path outside the archive")
            zip_file.extractall(directory)
    except zipfile.BadZipFile as error:
        raise InputError(f"{archive}: is not a valid zip file ({error})") from None
