"""The package's declared dependencies, notices and citation."""

import re
import subprocess
import sys
import tomllib
from importlib.metadata import packages_distributions
from itertools import chain

import grimp
from requirements import ROOT

from regpipe import __version__

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
REQUIREMENTS = list(chain(PROJECT["dependencies"], *PROJECT["optional-dependencies"].values()))
DEPENDENCIES = {re.match(r"[\w-]+", requirement)[0] for requirement in REQUIREMENTS}


def normalize_names(names):
    return {name.lower().replace("_", "-") for name in names}


def test_imports_are_declared_and_dependencies_are_used():
    modules = grimp.build_graph("regpipe", include_external_packages=True, cache_dir=None).modules
    modules -= {"regpipe", *sys.stdlib_module_names}
    # antspyx is in a separate environment, and torch pins the version of Triton.
    distributions = packages_distributions() | {"ants": ["antspyx"], "triton": ["torch"]}
    providers = {name: normalize_names(distributions.get(name, [name])) for name in modules if "." not in name}
    assert not [name for name, candidates in providers.items() if not candidates & normalize_names(DEPENDENCIES)]
    # nilearn holds the template's files, and torch imports tensorboard.
    assert normalize_names(DEPENDENCIES).difference(*providers.values()) == {"nilearn", "tensorboard"}


def test_tasks_import_without_torch():
    """The baselines' container images have every dependency but torch and tensorboard."""
    scripts = (path.read_text() for path in ROOT.glob("bin/regpipe-*") if path.name != "regpipe-train")
    modules = {re.search(r'run_task\("([\w.]+):', script)[1] for script in scripts}
    assert "regpipe.pipeline.tasks.register" in modules
    code = (
        f"import sys; sys.modules.update(torch=None, tensorboard=None); import regpipe.cli.tasks, {', '.join(modules)}"
    )
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)


def test_the_notices_list_exactly_the_dependencies():
    rows = re.findall(r"^\|.*", (ROOT / "THIRD_PARTY_NOTICES.md").read_text(), re.MULTILINE)
    assert set(re.findall(r"`(.+?)`", "".join(rows))) == DEPENDENCIES


def test_the_citation_names_this_version():
    assert f"\nversion: {__version__}\n" in (ROOT / "CITATION.cff").read_text()
