"""The two packages' public names, which are imported on first use."""

import copy
import subprocess
import sys
from pathlib import Path

import pytest

import registry
import tuner


def python(script):
    root = Path(__file__).parents[2]
    return subprocess.check_output([sys.executable, "-c", script], cwd=root, text=True).split()


@pytest.mark.parametrize("package", [registry, tuner])
def test_every_public_name_is_listed_and_found(package):
    for name in package.__all__:
        assert name in dir(package)
        assert getattr(package, name).__name__.rpartition(".")[2] == name
    with pytest.raises(AttributeError, match=f"'{package.__name__}' has no attribute 'absent'"):
        _ = package.absent


def test_importing_the_packages_loads_no_dependency():
    loaded = python("import sys, registry, tuner; print(*sys.modules)")
    assert not {"sqlalchemy", "numpy", "llvmlite"} & set(loaded)


def test_a_subpackage_does_not_hide_the_function_of_its_name():
    script = "import registry.dispatch.context; print(callable(registry.dispatch))"
    assert python(script) == ["True"]


@pytest.mark.parametrize("package", [registry, tuner])
def test_a_package_is_sent_to_other_processes_by_name(package):
    assert copy.deepcopy(package) is package
