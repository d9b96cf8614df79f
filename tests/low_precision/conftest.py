import pytest

from tests.support import backends


@pytest.fixture(autouse=True, scope="session")
def quantizing_backend():
    if backends.present()[0].reference:
        pytest.skip("the reference back end computes exact attention")
