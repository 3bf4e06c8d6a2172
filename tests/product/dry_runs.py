"""Validating the documented commands that CI cannot run, by letting the real program parse their options."""

import os
import re
import shlex
import subprocess
import sys
import tomllib
from itertools import groupby

import typer
from requirements import ROOT

from regpipe.cli.main import app

NOT_RUN = {
    "sets up a machine": r"\b(make|pip install|git clone)\b|^source |^export |scripts/",
    "downloads": r"fetch-models|install-tools",
    "needs a GPU, a cluster or containers": r"--device cuda|-profile |containers/build|^docker ",
    "needs data that is not in the repository, or an hour": r"benchmarks/",
    "trains, or needs trained weights": r"regpipe (train|brats-table)|--train\b|--weights",
    "takes many minutes": r"--preset (tuned|thesis)",
}

_EXIT_AFTER_PARSING = """
import argparse, runpy, sys
parse = argparse.ArgumentParser.parse_args
argparse.ArgumentParser.parse_args = lambda *arguments: parse(*arguments) and sys.exit()
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def is_runnable(line):
    return not any(re.search(pattern, line) for pattern in NOT_RUN.values())


def validate_command(line):
    for is_operator, words in groupby(shlex.split(line), lambda word: word in ("|", "&&")):
        if not is_operator:
            _validate_program_call(list(words))


def _validate_program_call(words):
    match words:
        case ["regpipe", *arguments]:
            _parse_regpipe_arguments(arguments)
        case ["nextflow", "run", ".", *options]:
            _parse_regpipe_arguments(["run", *options])
        case ["docker", "run", *rest] if "regpipe" in rest:
            _parse_regpipe_arguments(rest[rest.index("regpipe") + 1 :])
        case ["python", script, *options] if script.startswith("benchmarks/"):
            command = [sys.executable, "-c", _EXIT_AFTER_PARSING, ROOT / script, *options]
            subprocess.run(command, cwd=ROOT, env=os.environ | {"PYTHONPATH": f"{ROOT}/benchmarks"}, check=True)
        case ["containers/build", *options]:
            subprocess.run([ROOT / "containers/build", *options, "--help"], check=True)
        case ["make", *targets]:
            subprocess.run(["make", "--dry-run", *targets], cwd=ROOT, check=True)
        case ["pip", "install", package] if package.startswith("."):
            extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
            assert set(re.findall(r"\w+", package)) <= extras.keys()
        case [script, *_] if script.startswith("scripts/"):
            assert os.access(ROOT / script, os.X_OK)
        case [program, *_]:
            assert program in ("cd", "export", "git", "source", "xargs")


def _parse_regpipe_arguments(words):
    command = typer.main.get_command(app)
    while hasattr(command, "commands"):
        command = command.commands[words.pop(0)]
    nextflow_arguments = " ".join(command.make_context("regpipe", words).args)
    profiles = "|".join(re.findall(r"^    (\w+) \{$", (ROOT / "nextflow.config").read_text(), re.MULTILINE))
    assert re.fullmatch(rf"( ?(-resume|-stub|-c \S+|-params-file \S+|-profile (({profiles}),?)+))*", nextflow_arguments)
