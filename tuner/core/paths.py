"""Where things are: the data that ships with the package, and the user's folders."""

import os
from pathlib import Path

import platformdirs

_APPLICATION = "attention-tuner"
_PACKAGE = Path(__file__).resolve().parent.parent


def shipped(folder: str) -> Path:
    """`kernels`, `search_spaces` or `results`: inside the package, or else in the checkout."""
    data = _PACKAGE / "data"
    return (data if data.is_dir() else _PACKAGE.parent) / folder


def results_folder() -> Path:
    chosen = os.environ.get("TUNER_RESULTS")
    return Path(chosen).expanduser() if chosen else platformdirs.user_data_path(_APPLICATION)


def cache_folder() -> Path:
    chosen = os.environ.get("TUNER_CACHE")
    return Path(chosen).expanduser() if chosen else platformdirs.user_cache_path(_APPLICATION)
