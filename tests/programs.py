"""A plugin: with TUNEBOOK_REQUIRE_PROGRAMS=1, a skip for a missing program or extra is a failure.

Tests skip in pytest's usual ways. Where installing something would not help, the reason starts
with "this machine" or "opt-in", and the skip stands.
"""

import os

import pytest

EXCUSES = ("this machine", "opt-in")


def _judged(report):
    required = os.environ.get("TUNEBOOK_REQUIRE_PROGRAMS") == "1"
    if required and report.skipped and not hasattr(report, "wasxfail"):
        reason = report.longrepr[2].removeprefix("Skipped: ")
        if not reason.startswith(EXCUSES):
            report.outcome = "failed"
            report.longrepr = f"{reason}\nTUNEBOOK_REQUIRE_PROGRAMS=1 forbids this skip."
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return _judged((yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report():
    return _judged((yield))
