"""Keeps the tests, and the processes that they start, out of the user's cache of compiled code."""

import gc
import os
import tempfile
import zlib
from collections import defaultdict

import pytest

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # ONNX Runtime reads this as it is imported.
os.environ["TUNEBOOK_ASSUME_QUIET"] = "1"  # The tests run side by side.


def pytest_addoption(parser):
    parser.addoption("--long", action="store_true", help="run the slow tests too, and all cases")


def pytest_configure(config):
    config.pluginmanager.import_plugin("tests.programs")
    # Not a fixture: some modules compile as they are imported.
    folder, patch = tempfile.TemporaryDirectory(prefix="tunebook-cache-"), pytest.MonkeyPatch()
    patch.setenv("TUNEBOOK_CACHE_DIR", folder.name)
    patch.delenv("TUNEBOOK_CACHE_MB", raising=False)
    config.add_cleanup(folder.cleanup)
    config.add_cleanup(patch.undo)


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--long"):
        left_out = dict.fromkeys(x for x in items if x.get_closest_marker("slow"))
        cases = defaultdict(list)
        for x in sorted(items, key=lambda x: zlib.crc32(x.name.encode())):
            if x.get_closest_marker("sampled") and x not in left_out:
                cases[x.function].append(x)
        left_out |= {x: None for each in cases.values() for n, x in enumerate(each) if n % 4}
        items[:] = [x for x in items if x not in left_out]
        config.hook.pytest_deselected(items=list(left_out))


def pytest_collection_finish():
    """Compiling makes many objects, and each collection would walk all of PyTorch's."""
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    """The folder of a cache that is this test's alone, as a test that alters the compiler needs."""
    from tuner.kernel import code

    monkeypatch.setenv("TUNEBOOK_CACHE_DIR", str(tmp_path / "cache"))
    code._cached.cache_clear()
    yield tmp_path / "cache"
    code._cached.cache_clear()


@pytest.fixture
def long(request):
    return request.config.getoption("--long")
