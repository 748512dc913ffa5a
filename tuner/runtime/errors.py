"""The error for a call that PyTorch cannot compute either."""

from tuner.core.errors import UsageError


class ImpossibleCall(UsageError, RuntimeError):
    """A ValueError like our other refusals, and a RuntimeError for code written against PyTorch."""
