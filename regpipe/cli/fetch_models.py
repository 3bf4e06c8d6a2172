"""`regpipe fetch-models`."""

from pathlib import Path
from typing import Annotated

import typer

from regpipe.errors import InputError
from regpipe.preprocessing.segmentation.models.published import PUBLISHED_MODELS


def fetch_models(
    directory: Annotated[Path, typer.Argument(metavar="DIR", file_okay=False, help="The directory for --models.")],
    only: Annotated[str | None, typer.Option(metavar="|".join(PUBLISHED_MODELS), help="Fetch just this model.")] = None,
    source: Annotated[
        str | None, typer.Option(metavar="URL|DIR", help="A mirror or directory with the zip files, instead of Zenodo.")
    ] = None,
) -> None:
    """Download the weights of HD-BET and HD-GLIO.

    They segment brains and tumors. Fetch them once, on a machine with internet; an interrupted download resumes.
    """
    if only is not None and only not in PUBLISHED_MODELS:
        raise InputError(f"--only: {only!r} is unknown: choose {' or '.join(PUBLISHED_MODELS)}")

    from regpipe.preprocessing.segmentation.models.download import fetch_model

    for model in [PUBLISHED_MODELS[only]] if only else PUBLISHED_MODELS.values():
        typer.echo(
            f"{model.title}: its code is under Apache-2.0. Its weights are reported to be under {model.license}; "
            f"that is unverified, so read the terms at {model.record_url}"
        )
        status = "fetched into" if fetch_model(model, directory, source) else "already in"
        typer.echo(f"{model.title}: {status} {directory / model.name}, and verified")
