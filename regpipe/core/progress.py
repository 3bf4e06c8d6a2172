"""Progress as log records, which the command line displays as a bar or as plain lines."""

import logging

logger = logging.getLogger("regpipe")


def report_progress(stage: str, completed: int = 0, total: int | None = None) -> None:
    """Log that `completed` of the `total` steps of `stage` are finished."""
    logger.log(logging.DEBUG if completed else logging.INFO, stage, extra={"progress": (completed, total)})
