import hashlib
import io
import socket
import zipfile
from dataclasses import replace

import pytest
from preprocessing.segmentation.fakes import read_tree, write_published_models
from preprocessing.segmentation.local_server import run_server
from typer.testing import CliRunner

from regpipe.cli.fetch_models import fetch_models
from regpipe.cli.main import app
from regpipe.errors import InputError, ToolError
from regpipe.preprocessing.segmentation.models import download
from regpipe.preprocessing.segmentation.models.published import HD_BET, HD_GLIO, PUBLISHED_MODELS
from regpipe.preprocessing.segmentation.models.weights import MANIFEST_NAME, compute_checksum
from regpipe.preprocessing.segmentation.segmenters import load_segmenter, select_segmenters

HD_BET_URL_PATH = f"/files/{HD_BET.archive}"


@pytest.fixture
def originals(tmp_path):
    return write_published_models(tmp_path / "originals")


@pytest.fixture(autouse=True)
def server(originals, monkeypatch):
    """Every model's record is on the local server, and no other host can be resolved."""
    getaddrinfo = socket.getaddrinfo

    def resolve_loopback_only(host, *arguments, **options):
        assert host == "127.0.0.1", f"the test asked for {host}"
        return getaddrinfo(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", resolve_loopback_only)
    monkeypatch.setenv("no_proxy", "*")
    with run_server() as server:

        def publish_archive(name, members):
            archive = io.BytesIO()
            with zipfile.ZipFile(archive, "w") as writer:
                for member, data in members.items():
                    writer.writestr(str(member), data)
            server.files[f"/files/{PUBLISHED_MODELS[name].archive}"] = archive.getvalue()
            md5 = hashlib.md5(archive.getvalue()).hexdigest()
            monkeypatch.setitem(PUBLISHED_MODELS, name, replace(PUBLISHED_MODELS[name], record_url=server.url, md5=md5))

        for name in PUBLISHED_MODELS:
            publish_archive(name, {path: data for path, data in read_tree(originals / name).items() if data})
        server.publish_archive = publish_archive
        yield server


@pytest.fixture
def models(tmp_path):
    return tmp_path / "new" / "models"


def read_model_files(models):
    return {path: data for path, data in read_tree(models).items() if path.name != MANIFEST_NAME}


def test_command_fetches_both_models_and_states_their_licenses(models, originals, server):
    output = CliRunner().invoke(app, ["fetch-models", str(models)], catch_exceptions=False).output
    assert read_model_files(models) == read_tree(originals)
    assert all(text in output for text in ("CC BY-NC 4.0", "CC BY 4.0", "unverified", server.url))
    for segmenter in select_segmenters(models, None):
        segmenter.check_model()


def test_second_run_changes_nothing(models, server, capsys):
    fetch_models(models)
    times, server.requests = {path: path.stat().st_mtime_ns for path in (models, *models.rglob("*"))}, []
    fetch_models(models)
    assert not server.requests
    assert times == {path: path.stat().st_mtime_ns for path in (models, *models.rglob("*"))}
    assert capsys.readouterr().out.count("already in") == 2


def test_only_option_fetches_one_model(models, server):
    fetch_models(models, only="hd-bet")
    assert [path.name for path in models.iterdir()] == ["hd-bet"]
    assert server.requests == [(HD_BET_URL_PATH, 0)]
    with pytest.raises(InputError, match="--only: 'bet' is unknown"):
        fetch_models(models, only="bet")


@pytest.mark.parametrize(("supports_ranges", "expected_offsets"), [(True, [0, 1000, 3000]), (False, [0, 1000, 2000])])
def test_interrupted_download_is_retried(models, originals, server, supports_ranges, expected_offsets):
    server.byte_limits, server.supports_ranges = [1000, 2000], supports_ranges
    fetch_models(models, only="hd-bet")
    assert [start for _, start in server.requests] == expected_offsets
    assert read_model_files(models / "hd-bet") == read_tree(originals / "hd-bet")


def test_next_run_resumes_a_failed_download(models, originals, server):
    server.byte_limits = [70_000, 0, 0, 0]
    with pytest.raises(ToolError, match=r"could not be fetched.*run the command again"):
        fetch_models(models)
    assert [path.name for path in models.iterdir()] == [f"{HD_BET.archive}.part"]
    server.requests = []
    fetch_models(models)
    assert server.requests[0] == (HD_BET_URL_PATH, 70_000)
    assert read_model_files(models) == read_tree(originals)


def test_complete_partial_file_is_extracted(models, originals, server):
    models.mkdir(parents=True)
    (models / f"{HD_BET.archive}.part").write_bytes(server.files[HD_BET_URL_PATH])
    fetch_models(models)
    assert read_model_files(models) == read_tree(originals)


@pytest.mark.parametrize(("body", "message"), [(b"<html>Sign in</html>", "has the MD5.*discarded"), (None, "404")])
def test_invalid_response_leaves_no_file(models, server, body, message):
    server.files = {HD_BET_URL_PATH: body} if body else {}
    with pytest.raises(ToolError, match=message):
        fetch_models(models)
    assert not read_tree(models)


@pytest.mark.parametrize(
    ("member", "message"),
    [("../../outside", "has a path outside the archive"), ("readme", "does not contain fold_all/checkpoint")],
)
def test_invalid_archive_leaves_no_file(models, server, member, message):
    server.publish_archive("hd-bet", {member: b"text"})
    with pytest.raises(ToolError, match=message):
        fetch_models(models)
    assert list(models.parent.rglob("*")) == [models]


def test_download_over_the_size_limit_is_rejected(models, monkeypatch):
    monkeypatch.setattr(download, "MAX_BYTES", 1000)
    with pytest.raises(ToolError, match="exceeds the limit of 1,000 bytes"):
        fetch_models(models)
    assert not read_tree(models)


@pytest.mark.parametrize("damage", ["truncated", "changed"])
def test_damaged_file_is_detected_and_replaced(models, originals, damage):
    fetch_models(models)
    weights = models / "hd-glio" / HD_GLIO.files[0]  # torch's old format, which has no end marker
    weights.write_bytes(weights.read_bytes()[:-1] + (b"" if damage == "truncated" else b"!"))
    with pytest.raises(
        InputError, match="is truncated" if damage == "truncated" else "has changed since it was fetched"
    ):
        compute_checksum(load_segmenter("hd-glio", models / "hd-glio").directory, HD_GLIO.files[:1])
    fetch_models(models)
    assert read_model_files(models) == read_tree(originals)


def test_manually_populated_directory_is_not_replaced(originals, server):
    before = read_tree(originals)
    with pytest.raises(InputError, match="hd-bet: was not written by regpipe fetch-models"):
        fetch_models(originals)
    assert read_tree(originals) == before
    assert not server.requests


def test_source_may_be_a_mirror_or_a_directory(models, originals, server, tmp_path):
    server.files[f"/mirror/{HD_GLIO.archive}"] = server.files.pop(f"/files/{HD_GLIO.archive}")
    fetch_models(models, only="hd-glio", source=f"{server.url}/mirror/")
    archive = tmp_path / HD_BET.archive
    archive.write_bytes(server.files[HD_BET_URL_PATH][:-1])
    with pytest.raises(InputError, match="has the MD5"):
        fetch_models(models, source=str(tmp_path))
    assert archive.exists()
    archive.write_bytes(server.files[HD_BET_URL_PATH])
    fetch_models(models, source=str(tmp_path))
    assert read_model_files(models) == read_tree(originals)
    assert len(server.requests) == 1
