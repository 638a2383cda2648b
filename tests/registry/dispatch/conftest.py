import pytest

from registry import Registry


@pytest.fixture
def db(tmp_path):
    with Registry(tmp_path / "schedules.db") as registry:
        yield registry


@pytest.fixture
def other():
    with Registry(":memory:") as registry:
        yield registry
