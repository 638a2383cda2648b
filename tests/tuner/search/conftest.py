import pytest

from registry import Registry


@pytest.fixture
def db():
    with Registry(":memory:") as registry:
        yield registry
