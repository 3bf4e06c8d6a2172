"""The official BIDS validator, which runs offline."""

import json
import subprocess
import sys
from pathlib import Path


def list_bids_errors(directory):
    command = [Path(sys.executable).with_name("bids-validator-deno"), "--json", directory]
    issues = json.loads(subprocess.run(command, capture_output=True, timeout=300).stdout)["issues"]["issues"]
    return [issue for issue in issues if issue["severity"] == "error"]
