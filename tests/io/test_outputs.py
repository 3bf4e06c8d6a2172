import errno
import fcntl
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from itertools import count
from pathlib import Path

import pytest

from regpipe.errors import InputError
from regpipe.io import outputs
from regpipe.io.outputs import OutputDirectory, check_output_file, read_metadata, write_atomically, write_metadata
from regpipe.io.result import open_result_directory, read_result

MANIFEST = "manifest.json"


def write_set(directory, version, names, protected_inputs=(), manifest_name=MANIFEST):
    """Write files that contain `version`. As in a result, the manifest lists the files that may be replaced."""
    manifest = directory / manifest_name
    owned_names = read_metadata(manifest, 1)["names"] if manifest.exists() else ()
    with OutputDirectory(directory, protected_inputs, owned_names).write(manifest_name) as temporary_directory:
        for name in names:
            (temporary_directory / name).write_text(version)
        write_metadata(temporary_directory / manifest_name, 1, {"names": [manifest_name, *names]})


def read_files(directory):
    """The visible files other than manifests."""
    return {path.name: path.read_text() for path in directory.glob("[!.]*") if path.suffix != ".json"}


def snapshot_kills(directory, write, monkeypatch):
    """Call `write`, and return `directory` in a copy of its parent from before each rename or deletion, and at the end.

    Each copy is what SIGKILL would leave at that step. An exception would not do, because it runs cleanup handlers.
    """
    snapshots, numbers = [], count()

    def save_snapshot():
        parent = shutil.copytree(directory.parent, f"{directory.parent}-{next(numbers)}")
        snapshots.append(Path(parent, directory.name))

    def wrap_operation(operation):
        def run_operation(*arguments, **keywords):
            save_snapshot()
            return operation(*arguments, **keywords)

        return run_operation

    with monkeypatch.context() as patch:
        for name in ("replace", "unlink", "link"):
            patch.setattr(os, name, wrap_operation(getattr(os, name)))
        write()
    save_snapshot()
    return snapshots


@pytest.fixture
def directory(tmp_path):
    """A complete set of outputs, and a file of the user's."""
    write_set(directory := tmp_path / "parent/out", "old", ["a", "z"])
    (directory / "notes").write_text("user")
    return directory


OLD_FILES = {"a": "old", "z": "old", "notes": "user"}
NEW_FILES = {"a": "new", "y": "new", "notes": "user"}


def test_new_set_replaces_owned_files_and_leaves_no_temporary_file(directory):
    write_set(directory, "new", ["a", "y"])
    assert read_files(directory) == NEW_FILES
    assert {path.name for path in directory.iterdir()} == {MANIFEST, *NEW_FILES}


@pytest.mark.parametrize("create", [Path.touch, Path.mkdir, lambda path: path.symlink_to("absent")])
def test_unowned_entry_is_rejected_before_anything_changes(directory, create):
    create(directory / ".y")
    with pytest.raises(InputError, match=r"out/\.y: is not an output of this command"):
        write_set(directory, "new", ["a", ".y"])
    assert read_files(directory) == OLD_FILES
    assert {path.name for path in directory.iterdir()} == {MANIFEST, ".y", *OLD_FILES}


def test_file_created_during_the_block_is_not_overwritten(tmp_path):
    output = OutputDirectory(tmp_path)
    output.check(["a"])
    with pytest.raises(InputError, match="is not an output"), output.write(MANIFEST) as temporary_directory:  # noqa: PT012
        (temporary_directory / "a").write_text("new")
        (tmp_path / "a").write_text("user")
    assert read_files(tmp_path) == {"a": "user"}


@pytest.mark.parametrize("alias", ["out/a", "out/../out/a", "symlink", "hardlink", "directory_link/a"])
@pytest.mark.parametrize("output_path", ["out", "directory_link", "new/../out"])
def test_input_is_protected_under_any_path(directory, monkeypatch, alias, output_path):
    monkeypatch.chdir(directory.parent)
    Path("symlink").symlink_to("out/a")
    Path("hardlink").hardlink_to("out/a")
    Path("directory_link").symlink_to("out")
    with pytest.raises(InputError, match=f"^{output_path}/a: is an input"):
        OutputDirectory(Path(output_path), [Path(alias)], ["a"]).check(["a"])
    with pytest.raises(InputError, match="is an input"):
        check_output_file(Path(output_path, "a"), [Path(alias)])
    assert not Path("new").exists()


def test_input_is_protected_at_the_commit(directory):
    with pytest.raises(InputError, match="a: is an input"):
        write_set(directory, "new", ["a"], [directory / "a"])
    assert read_files(directory) == OLD_FILES


def test_stale_file_that_is_an_input_is_kept(directory, tmp_path):
    (tmp_path / "link").symlink_to(directory / "z")
    write_set(directory, "new", ["a"], [tmp_path / "absent", tmp_path / "link"])
    assert read_files(directory) == OLD_FILES | {"a": "new"}


def test_owned_link_is_replaced_without_changing_its_target(directory, tmp_path):
    (directory / "a").rename(tmp_path / "target")
    (directory / "a").symlink_to(tmp_path / "target")
    write_set(directory, "new", ["a", "y"])
    assert read_files(directory) == NEW_FILES
    assert (tmp_path / "target").read_text() == "old"


def test_owned_names_cannot_refer_to_directories_or_other_locations(directory, tmp_path):
    (tmp_path / "outside").write_text("user")
    (directory / ".subdirectory").mkdir()
    names = [MANIFEST, "a", "z", "../../outside", str(tmp_path / "outside"), "", "..", ".subdirectory"]
    write_metadata(directory / MANIFEST, 1, {"names": names})
    with pytest.raises(InputError, match="is not an output"):
        write_set(directory, "new", [".subdirectory"])
    write_set(directory, "new", ["a", "y"])
    assert read_files(directory) == NEW_FILES
    assert (tmp_path / "outside").exists()
    assert (directory / ".subdirectory").is_dir()


@pytest.mark.parametrize("error_type", [OSError, KeyboardInterrupt])
def test_failure_in_the_block_changes_nothing(directory, error_type):
    output = OutputDirectory(directory, owned_names=[MANIFEST, "a", "z"])
    with pytest.raises(error_type), output.write(MANIFEST) as temporary_directory:  # noqa: PT012
        (temporary_directory / "a").write_text("new")
        raise error_type
    with pytest.raises(error_type), write_atomically(directory / "a") as temporary_path:  # noqa: PT012
        temporary_path.write_text("new")
        raise error_type
    assert read_files(directory) == OLD_FILES
    assert {path.name for path in directory.iterdir()} == {MANIFEST, *OLD_FILES}


def test_kill_at_any_step_leaves_a_manifest_only_with_its_complete_set(directory, monkeypatch):
    snapshots = snapshot_kills(directory, lambda: write_set(directory, "new", ["a", "y"]), monkeypatch)
    assert sum(not (snapshot / MANIFEST).exists() for snapshot in snapshots) == 5  # three renames out, then three in
    for snapshot in snapshots:
        assert not {"old", "new"} <= set(read_files(snapshot).values())
        if (snapshot / MANIFEST).exists():
            is_new = "y" in read_metadata(snapshot / MANIFEST, 1)["names"]
            assert read_files(snapshot) == (NEW_FILES if is_new else OLD_FILES)


def test_next_run_completes_a_killed_commit_even_if_it_fails(directory, monkeypatch):
    for snapshot in snapshot_kills(directory, lambda: write_set(directory, "new", ["a", "y"]), monkeypatch):
        with pytest.raises(KeyError), OutputDirectory(snapshot).write(MANIFEST):
            raise KeyError
        names = read_metadata(snapshot / MANIFEST, 1)["names"]
        assert read_files(snapshot) == (NEW_FILES if "y" in names else OLD_FILES)
        assert {path.name for path in snapshot.iterdir()} == {*names, "notes"}


def test_directory_without_other_files_is_complete_at_every_step_and_keeps_its_inode(directory, monkeypatch):
    (first := directory.with_name("first")).mkdir()
    (second := directory.with_name("second")).mkdir()
    if not outputs._exchange_paths(first, second):
        pytest.skip("the file system cannot exchange directories")
    first.rmdir(), second.rmdir(), (directory / "notes").unlink()
    inode = directory.stat().st_ino
    for snapshot in snapshot_kills(directory, lambda: write_set(directory, "new", ["a", "y"]), monkeypatch):
        is_new = "y" in read_metadata(snapshot / MANIFEST, 1)["names"]
        assert read_files(snapshot) | {"notes": "user"} == (NEW_FILES if is_new else OLD_FILES)
        write_set(snapshot, "newer", ["b"])
        assert {path.name for path in snapshot.parent.rglob("*")} == {"out", MANIFEST, "b"}
    assert directory.stat().st_ino == inode


def test_current_directory_is_written_without_locks_or_exchange(tmp_path, monkeypatch):
    def reject_lock(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", reject_lock)
    monkeypatch.setattr(outputs, "_exchange_paths", lambda *_: pytest.fail("the current directory was exchanged"))
    monkeypatch.chdir(tmp_path)
    write_set(Path(), "old", ["a", "z"])
    write_set(Path(), "new", ["a"])
    assert {path.name for path in Path().iterdir()} == {MANIFEST, "a"}


def write_result_files(directory, scan_count, manifest_name):
    scans = [{"to_mean": f"scan{number + 1}_to_mean.nii.gz"} for number in range(scan_count)]
    for scan in scans:
        (directory / scan["to_mean"]).write_text(str(scan_count))
    write_metadata(directory / manifest_name, 1, {"regpipe": "0.1.0", "scans": scans})


def save_result(output, scan_count):
    with output.write("result.json") as temporary_directory:
        write_result_files(temporary_directory, scan_count, "result.json")


def test_concurrent_run_waits_and_replaces_the_whole_result(tmp_path):
    first, second = (open_result_directory(tmp_path / "out") for _ in range(2))
    with ThreadPoolExecutor() as executor:
        with first.write("result.json") as temporary_directory:
            future = executor.submit(save_result, second, 1)
            assert not wait([future], timeout=0.1).done
            write_result_files(temporary_directory, 3, "result.json")
        future.result()
    assert {path.name for path in tmp_path.rglob("*")} == {"out", "result.json", "scan1_to_mean.nii.gz"}


def test_reserved_directory_rejects_a_second_run_and_is_not_left_empty(tmp_path):
    output = OutputDirectory(tmp_path / "new/run")
    with output.reserve():
        with pytest.raises(InputError, match="run: another run is writing"), output.reserve():
            pass
        assert output.path.is_dir()
    assert not list(tmp_path.iterdir())


def test_rerun_removes_the_lock_and_temporary_files_of_a_killed_process(directory):
    code = "o.OutputDirectory(p).write('m'), o.write_atomically(p / 'a') as t: t.touch(); os.kill(os.getpid(), 9)"
    header = "import os, pathlib; import regpipe.io.outputs as o; p = pathlib.Path('out')"
    assert subprocess.run([sys.executable, "-c", f"{header}\nwith {code}"], cwd=directory.parent).returncode == -9
    assert len(list(directory.glob(".*"))) == 4
    write_set(directory, "new", ["a", "y"])
    outputs.write_text(directory / "a", "new")
    assert {path.name for path in directory.iterdir()} == {MANIFEST, *NEW_FILES}


def test_rerun_recovers_from_a_kill_of_the_first_release(tmp_path):
    (draft := tmp_path / ".draft-a1b2c3_4").mkdir(0o700)
    (tmp_path / ".draft-chapter1").mkdir(0o755)
    write_result_files(draft, 2, "result.json")
    (draft / "scan2_to_mean.nii.gz").rename(tmp_path / "scan2_to_mean.nii.gz")
    save_result(open_result_directory(tmp_path), 1)
    assert {path.name for path in tmp_path.iterdir()} == {".draft-chapter1", "result.json", "scan1_to_mean.nii.gz"}


def test_only_a_manifest_makes_files_replaceable(tmp_path):
    write_result_files(tmp_path, 2, "interval.json")
    save_result(open_result_directory(tmp_path), 1)
    assert {path.name for path in tmp_path.iterdir()} == {"result.json", "scan1_to_mean.nii.gz"}
    (tmp_path / "interval.json").write_text("stale")
    with pytest.raises(InputError, match=r"result\.json: is not the manifest"):
        read_result(tmp_path)
    for path in tmp_path.glob("*.json"):
        path.unlink()
    with pytest.raises(InputError, match=r"scan1_to_mean\.nii\.gz: is not an output"):
        save_result(open_result_directory(tmp_path), 1)


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space left on device"), OSError("0 of 8 bytes written")])
def test_write_error_names_the_output_path(directory, error):
    cause = error.strerror or str(error)
    with (
        pytest.raises(OSError, match=cause),
        OutputDirectory(directory).write(MANIFEST) as temporary_directory,
        write_atomically(temporary_directory / "b"),
    ):
        raise error
    assert (error.filename, error.strerror) == (str(directory / "b"), cause)


def test_rerun_succeeds_after_a_kill_at_any_step_of_two_runs(directory, monkeypatch):
    for first in snapshot_kills(directory, lambda: write_set(directory, "new", ["a", "y"]), monkeypatch):
        for second in snapshot_kills(first, lambda path=first: write_set(path, "newer", ["b", "z"]), monkeypatch):
            with pytest.raises(InputError, match="notes: is not an output"):
                OutputDirectory(second).check(["notes"])
            write_set(second, "newest", ["y"])
            assert read_files(second) == {"y": "newest", "notes": "user"}
            assert not list(second.parent.rglob(".*"))


def test_another_set_keeps_the_files_of_a_killed_run(directory, monkeypatch):
    for snapshot in snapshot_kills(directory, lambda: write_set(directory, "new", ["a", "y"]), monkeypatch):
        write_set(snapshot, "other", ["b"], manifest_name="other.json")
        assert read_files(snapshot) in (OLD_FILES | {"b": "other"}, NEW_FILES | {"b": "other"})
        write_set(snapshot, "new", ["a", "y"])
        assert read_files(snapshot) == NEW_FILES | {"b": "other"}


@pytest.mark.parametrize("open_output", [write_atomically, lambda path: OutputDirectory(path).write(MANIFEST)])
def test_file_in_place_of_a_directory_is_named_and_kept(directory, open_output):
    with pytest.raises(InputError, match="notes: is not a writable directory"), open_output(directory / "notes/x/y"):
        pass
    assert read_files(directory) == OLD_FILES


@pytest.mark.skipif(os.geteuid() == 0, reason="root ignores permissions")
@pytest.mark.parametrize("mode", [0o500, 0o600])
def test_directory_without_permissions_is_rejected(tmp_path, mode):
    (tmp_path / "locked").mkdir(mode)
    with pytest.raises(InputError, match="locked: is not a writable directory"):
        OutputDirectory(tmp_path / "locked" / "out").check()


def test_named_output_may_replace_a_file_but_not_a_directory(directory):
    check_output_file(directory / "notes")
    with pytest.raises(InputError, match="out: is not an output"):
        check_output_file(directory)


@pytest.mark.parametrize(
    ("content", "cause"),
    [(b"{", "is damaged"), (b"[]", "is damaged"), (b"\xff", "is damaged"), (b'{"format": 2}', "has format 2")],
)
def test_invalid_metadata_is_rejected(tmp_path, content, cause):
    (tmp_path / MANIFEST).write_bytes(content)
    with pytest.raises(InputError, match=f"{MANIFEST}: {cause}"):
        read_metadata(tmp_path / MANIFEST, 1)
