"""Write regpipe's dependencies as core.in, torch.in and one file for each extra, beside the lock file."""

import shutil
import sys
import tomllib
from pathlib import Path

source_directory, output_directory = map(Path, sys.argv[1:])
project = tomllib.loads((source_directory / "pyproject.toml").read_text())["project"]
torch = [line for line in project["dependencies"] if line.startswith(("torch", "tensorboard"))]
core = [line for line in project["dependencies"] if line not in torch]

output_directory.mkdir()
shutil.copy(source_directory / "requirements.lock", output_directory)
for name, lines in {"core": core, "torch": torch, **project["optional-dependencies"]}.items():
    (output_directory / f"{name}.in").write_text("\n".join(lines) + "\n")
