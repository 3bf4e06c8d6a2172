"""`python -m regpipe`, for a checkout that is not installed."""

from regpipe.cli.main import main

main()
