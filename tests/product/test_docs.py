"""Runs the documented commands and checks the links. Each page starts with the outputs of the README's commands."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from urllib.parse import urlsplit

import pytest
import typer
from dry_runs import is_runnable, validate_command
from manual import PAGES, README, list_anchors, list_code_blocks, list_commands, list_links, split_commands
from pipeline_runs import find_nextflow
from reader_files import write_earlier_runs, write_inputs
from requirements import ROOT, install_tool

from regpipe.core.tools import ANTS

# antspyx provides the ANTs programs as functions.
ANTS_PROGRAM = """#!/bin/sh
exec {python} -c 'import sys; from ants import lib; sys.exit(lib.antsApplyTransforms(sys.argv[1:]))' "$@"
"""
UNRUNNABLE_COMMANDS = {line for page in (README, *PAGES) for line in list_commands(page) if not is_runnable(line)}

parametrize_documents = pytest.mark.parametrize(
    "page", [README, *PAGES, ROOT / "CHANGELOG.md", ROOT / "THIRD_PARTY_NOTICES.md"], ids=lambda page: page.name
)


def run_code_blocks(page, directory, environment, skipped_commands=()):
    for language, text in list_code_blocks(page):
        if language == "python":
            subprocess.run(["python", "-c", text], cwd=directory, env=environment, check=True)
        elif language == "sh":
            lines = [line for line in split_commands(text) if is_runnable(line) and line not in skipped_commands]
            command = ["bash", "-euxo", "pipefail", "-c", "\n".join(lines)]
            subprocess.run(command, cwd=directory, env=environment, check=True)


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    """Environment variables with regpipe, nextflow and antsApplyTransforms on PATH."""
    program = tmp_path_factory.mktemp("bin") / "antsApplyTransforms"
    program.write_text(ANTS_PROGRAM.format(python=shlex.join(install_tool(ANTS).get_python_command())))
    program.chmod(0o755)
    search_path = [Path(sys.executable).parent, *os.get_exec_path(), find_nextflow(), program.parent]
    return os.environ | {"PATH": os.pathsep.join(map(str, search_path))}


@pytest.fixture(scope="module")
def readme_directory(environment, tmp_path_factory):
    directory = tmp_path_factory.mktemp("readme")
    write_inputs(directory)
    run_code_blocks(README, directory, environment)
    write_earlier_runs(directory)
    return directory


def test_readme_commands_write_subject_and_cohort_reports(readme_directory):
    for name in ("result/report.html", "result/growth.csv", "results/report.html", "results/sub-001/report.html"):
        assert (readme_directory / name).stat().st_size


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_code_blocks_run(environment, readme_directory, tmp_path, page):
    shutil.copytree(readme_directory, tmp_path, symlinks=True, copy_function=os.link, dirs_exist_ok=True)
    run_code_blocks(page, tmp_path, environment, skipped_commands=list_commands(README))


@pytest.mark.parametrize("line", sorted(UNRUNNABLE_COMMANDS))
def test_unrunnable_command_parses(line):
    validate_command(line)


@pytest.mark.parametrize(
    "line",
    [
        "regpipe train --out run --epoch 3",
        "nextflow run . -profile slurm,aptainer",
        "regpipe run --train --surgery surgeries.csv",
        "python benchmarks/scale.py --no-such-option",
        "containers/build --apptainer --engin podman",
        "pip install '.[itk]'",
        "make tests-all",
    ],
)
def test_misspelled_command_is_rejected(line):
    with pytest.raises((AssertionError, subprocess.CalledProcessError, typer.TyperException)):
        validate_command(line)


@parametrize_documents
def test_untested_code_blocks_contain_no_commands(page):
    for language, text in list_code_blocks(page):
        if language not in ("sh", "python"):
            assert language in ("text", "csv", "json", "groovy")
            assert not re.search(r"^(regpipe|nextflow|python|make) ", text, re.MULTILINE)


@parametrize_documents
def test_links_resolve_to_files_and_headings(page):
    for link in (link for link in map(urlsplit, list_links(page)) if not link.scheme):
        target = page.parent / link.path if link.path else page
        assert target.exists(), link.geturl()
        assert not link.fragment or link.fragment in list_anchors(target), link.geturl()


def test_readme_links_every_page():
    assert {ROOT / urlsplit(link).path for link in list_links(README)} >= set(PAGES)
