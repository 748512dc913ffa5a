"""Arithmetic and comparisons from a search space's file. They can run no other code."""

import ast
import functools
from collections.abc import Iterable, Mapping
from typing import Any

import simpleeval

from tuner.core.errors import UsageError, unknown

_NODES = (
    *(ast.BoolOp, ast.BinOp, ast.UnaryOp, ast.Compare, ast.IfExp, ast.Name, ast.Constant),
    *(ast.Tuple, ast.List, ast.Load, ast.boolop, ast.cmpop, ast.unaryop),
    *(ast.Add, ast.Sub, ast.Mult, ast.Div, ast.FloorDiv, ast.Mod, ast.Pow, ast.BitAnd),
)


def _power(base: float, exponent: float) -> float:
    if abs(base) > 2**64 or abs(exponent) > 64:
        raise OverflowError("the power is too large")
    return base**exponent


def _remainder(dividend: float, divisor: float) -> float:
    if isinstance(dividend, str):
        raise TypeError("% needs numbers")
    return dividend % divisor


_OPERATORS = simpleeval.DEFAULT_OPERATORS | {ast.Pow: _power, ast.Mod: _remainder}


class Expression:
    """A parsed expression over the `known` names. Calling it with their values evaluates it."""

    def __init__(self, text: str, known: Iterable[str]) -> None:
        self.text = text
        try:
            self._tree = ast.parse(text.strip(), mode="eval").body
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            raise UsageError(f"{text!r} is not an expression") from None
        nodes = list(ast.walk(self._tree))
        if not all(isinstance(node, _NODES) for node in nodes):
            raise UsageError(f"{text!r} may hold only arithmetic and comparisons")
        self.names = tuple(sorted({node.id for node in nodes if isinstance(node, ast.Name)}))
        known = list(known)
        for name in self.names:
            if name not in known:
                raise UsageError(f"{text!r}: {unknown('name', name, known)}")
        # An expression names few parameters, so enumerating a space asks the same thing often.
        self._remembered = functools.lru_cache(4096)(self._evaluate)

    def __call__(self, values: Mapping[str, Any]) -> Any:
        return self._remembered(*(values[name] for name in self.names))

    def __reduce__(self) -> tuple[Any, ...]:
        return Expression, (self.text, self.names)

    def _evaluate(self, *values: Any) -> Any:
        names = dict(zip(self.names, values, strict=True))
        evaluator = simpleeval.EvalWithCompoundTypes(_OPERATORS, {}, names)
        try:
            return evaluator.eval(self.text, self._tree)
        except (ArithmeticError, TypeError, RecursionError, simpleeval.InvalidExpression) as error:
            raise UsageError(f"{self.text!r} fails at {names}: {error}") from None
