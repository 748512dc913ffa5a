import os
import signal

import pytest
import torch
from hypothesis import settings

# The same examples on every run, and no deadline for a busy machine to miss.
settings.register_profile("repeatable", derandomize=True, deadline=None)
settings.load_profile("repeatable")


def pytest_configure():
    # A shell starts background jobs with Ctrl-C ignored, which the tests' children would inherit.
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_modifyitems(config, items):
    if not torch.cuda.is_available():
        config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker("gpu")])
        items[:] = [item for item in items if not item.get_closest_marker("gpu")]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    beyond_ci = any(map(item.get_closest_marker, ("gpu", "hardware", "network")))
    return report if beyond_ci else _forbid_skip(report)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _forbid_skip((yield))


def _forbid_skip(report):
    """CI installs every tool that the tests need, so a skip there hides a broken set-up."""
    if os.environ.get("CI") and report.skipped and not hasattr(report, "wasxfail"):
        report.outcome, report.longrepr = "failed", f"{report.longrepr[2]}; CI allows no skip"
    return report


@pytest.fixture(scope="session", autouse=True)
def binary_cache(tmp_path_factory):
    """One cache for the whole run, never the user's own unless TUNER_CACHE names it."""
    os.environ.setdefault("TUNER_CACHE", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture(autouse=True)
def results(tmp_path, monkeypatch):
    """An empty results folder for each test."""
    monkeypatch.setenv("TUNER_RESULTS", str(tmp_path / "results"))
    return tmp_path / "results"
