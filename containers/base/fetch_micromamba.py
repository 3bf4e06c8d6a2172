"""Install conda-forge's micromamba in the prefix given."""

import asyncio
import os
import sys

from rattler import VirtualPackage, install, solve


async def main(prefix: str) -> None:
    packages = await solve(["conda-forge"], ["micromamba==2.9.0"], virtual_packages=VirtualPackage.detect())
    await install(packages, prefix, show_progress=False)


asyncio.run(main(sys.argv[1]))
os._exit(0)  # rattler's threads can crash Python while it shuts down
