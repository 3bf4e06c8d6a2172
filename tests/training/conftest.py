import pytest

from regpipe.core.threads import limit_threads


@pytest.fixture(autouse=True)
def single_thread():
    """On a busy machine torch's threads wait for each other, and small networks train ten times slower."""
    with limit_threads(1):
        yield
