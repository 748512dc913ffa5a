"""The errors of the runtime's functions."""

import functools
import os
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from tuner.core.errors import UsageError

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


class ImpossibleCall(UsageError, RuntimeError):
    """A ValueError like our other refusals, and a RuntimeError for code written against PyTorch."""


def refusing_as_ours(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Makes a function raise ImpossibleCall where an operator of PyTorch's refuses its tensors."""

    @functools.wraps(function)
    def wrapper(*arguments: _Arguments.args, **keywords: _Arguments.kwargs) -> _Result:
        try:
            return function(*arguments, **keywords)
        except RuntimeError as error:
            # Other classes, such as running out of memory, tell the application something else.
            if type(error) not in (RuntimeError, NotImplementedError):
                raise
            raise ImpossibleCall(f"PyTorch cannot compute this call: {error}") from error

    return wrapper


def require_path(name: str, path: object) -> str:
    if not isinstance(path, (str, os.PathLike)) or not isinstance(text := os.fspath(path), str):
        raise UsageError(f"{name} must be a str or a Path, not {type(path).__name__}")
    if "\0" in text:
        raise UsageError(f"{name} cannot hold a null character")
    return text
