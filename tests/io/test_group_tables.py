import subprocess
import sys
from pathlib import Path


def run_groups(directory, *options):
    command = [Path(sys.executable).with_name("regpipe"), "groups", "--input", "scans.csv", *options]
    return subprocess.run(command, cwd=directory, capture_output=True, text=True)


def test_command_writes_members_and_exclusions_without_images(tmp_path):
    days = {"a": 0, "b": 110, "c": 200, "d": 300, "e": 9000}
    rows = "".join(f"007,{session},{day},absent.nii\n" for session, day in days.items())
    (tmp_path / "scans.csv").write_text("subject,session,date,flair\n" + rows)
    (tmp_path / "surgeries.csv").write_text("subject,date\n007,100\n")
    process = run_groups(tmp_path, "--surgeries", "surgeries.csv", "--group_size", "2", "--out", "out/groups.csv")

    assert process.stdout.splitlines()[-1] == "Groups: 1, subjects: 1, sessions: 2, excluded sessions: 3"
    assert (tmp_path / "out/groups.csv").read_text().splitlines() == [
        "group,subject,session,date",
        "007+c+d,007,c,200",
        "007+c+d,007,d,300",
    ]
    assert (tmp_path / "out/groups_left_out.csv").read_text().splitlines()[1:] == [
        '007,a,0,"a group needs 2 sessions with no surgery between them, but its interval has 1"',
        '007,b,110,"10 days after a surgery, within the 90 days of recovery"',
        "007,e,9000,no group of 2 that includes it spans 60 to 3287 days",
    ]

    across_options = ("--surgeries", "surgeries.csv", "--across-surgery", "--out", "pairs.csv")
    for options, later in (((), "bcd"), (("--recovery-days", "30"), "cd")):
        run_groups(tmp_path, *across_options, *options)
        names = [line.split(",")[0] for line in (tmp_path / "pairs.csv").read_text().splitlines()[1::2]]
        assert names == [f"007+a+{session}" for session in later]


def test_command_replaces_only_its_own_table_of_exclusions(tmp_path):
    (tmp_path / "scans.csv").write_text("subject,session,date,flair\np,1,0,a.nii\n")
    (excluded := tmp_path / "groups_left_out.csv").write_text("subject,note\n")
    assert "groups_left_out.csv: is not an output" in run_groups(tmp_path, "--out", "groups.csv").stderr
    assert excluded.read_text() == "subject,note\n"
    assert not (tmp_path / "groups.csv").exists()
    excluded.write_text("subject,session,date,reason\n")
    assert run_groups(tmp_path, "--out", "groups.csv").returncode == 0
    assert len(excluded.read_text().splitlines()) == 2


def test_command_does_not_overwrite_another_table(tmp_path):
    for name in ("scans.csv", "other.csv"):
        (tmp_path / name).write_text("subject,session,date,flair\np,1,0,a.nii\n")
    assert "other.csv: is not an output" in run_groups(tmp_path, "--out", "other.csv").stderr
    assert (tmp_path / "other.csv").read_text() == (tmp_path / "scans.csv").read_text()


def test_command_does_not_overwrite_its_input(tmp_path):
    text = "subject,session,date,flair\np,1,0,a.nii\n"
    (tmp_path / "scans.csv").write_text(text)
    process = run_groups(tmp_path, "--out", "scans.csv")
    assert process.returncode == 2
    assert process.stderr == "scans.csv: is an input, and would be overwritten; choose another output path\n"
    assert (tmp_path / "scans.csv").read_text() == text
