"""`regpipe install-tools`."""

from typing import Annotated

import typer

from regpipe.core.environments.environment import ENVIRONMENTS
from regpipe.errors import InputError


def install_tools(
    names: Annotated[list[str], typer.Argument(metavar="TOOL...", help=f"Any of: {', '.join(ENVIRONMENTS)}.")],
) -> None:
    """Install tools that need their own Python environment.

    ants is the ANTs baseline and Atropos; segmenters is HD-BET and nnU-Net. The environments are created in
    $REGPIPE_TOOLS_DIR, by default ~/.local/share/regpipe/tools.
    """
    if unknown_names := [name for name in names if name not in ENVIRONMENTS]:
        raise InputError(f"tool {unknown_names[0]!r} is unknown: choose among {', '.join(ENVIRONMENTS)}")

    from regpipe.core.environments.install import install_environment

    for name in names:
        environment = ENVIRONMENTS[name]
        if not environment.is_installed:
            typer.echo(f"{name}: installing in {environment.directory}")
        typer.echo(f"{name}: {'installed' if install_environment(environment) else 'already installed'}")
