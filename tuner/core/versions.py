"""The versions that every run records."""

import contextlib
import importlib.metadata
import platform


def own_versions() -> dict[str, str]:
    versions = {}
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):  # a bare checkout has none
        versions["attention-tuner"] = importlib.metadata.version("attention-tuner")
    return versions | {"python": platform.python_version()}
