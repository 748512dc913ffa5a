"""A user's kernel among the built-in families of a run."""

from collections.abc import Callable, Mapping, Sequence

from tuner.core.device import Device
from tuner.core.errors import UsageError, unknown
from tuner.core.workload import Row
from tuner.families.family import Family
from tuner.families.user import UserKernel


def with_kernel(
    families: Mapping[str, Family], kernel: UserKernel, asked: Sequence[str]
) -> dict[str, Family]:
    """It comes first, so that its start is the default config and is in every final."""
    joined = {kernel.name: kernel, **families}
    for name in asked:
        if name not in joined:
            raise unknown("kernel", name, joined)
    return joined


def checked_user_kernels(
    families: Mapping[str, Family], rows: Sequence[Row], device: Device, warn: Callable[[str], None]
) -> list[str]:
    """The names of users' kernels. Raises UsageError if one can be tried on none of the rows."""
    user_kernels = [family for family in families.values() if isinstance(family, UserKernel)]
    for kernel in user_kernels:
        refusals = {row.problem: kernel.space_refusal(row.problem, device) for row in rows}
        texts = [f"{kernel.name} cannot serve {p}: {why}" for p, why in refusals.items() if why]
        if len(texts) == len(refusals):
            raise UsageError(f"{kernel.space.path.name}: on {device.name}, {texts[0]}")
        for text in texts:
            warn(text)
    return [kernel.name for kernel in user_kernels]
