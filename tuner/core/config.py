"""One choice of a value for every parameter."""

from collections.abc import Iterator, Mapping
from typing import Any

Value = int | float | str | bool


class Config(Mapping[str, Any]):
    """An immutable, hashable mapping from parameter names to values."""

    __slots__ = ("_values",)

    def __init__(self, values: Mapping[str, Value] | None = None, /, **more: Value) -> None:
        self._values = {**(values or {}), **more}

    def __getitem__(self, name: str) -> Any:
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __eq__(self, other: object) -> bool:
        # Mapping's own copies both sides, and the runtime compares configs at each new length.
        return self._values == (other._values if isinstance(other, Config) else other)

    def __hash__(self) -> int:
        return hash(frozenset(self._values.items()))

    def __repr__(self) -> str:
        return f"Config({self._values})"

    def __str__(self) -> str:
        return " ".join(f"{name}={value}" for name, value in self._values.items())
