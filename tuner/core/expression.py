"""Arithmetic and comparisons from a search space's file. They can run no other code."""

import ast
import functools
import operator
import threading
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import simpleeval

from tuner.core import limits
from tuner.core.errors import UsageError, quoted, unknown

REMEMBERED = 4096  # the most results that an expression keeps

_NODES = (
    *(ast.BoolOp, ast.BinOp, ast.UnaryOp, ast.Compare, ast.IfExp, ast.Name, ast.Constant),
    *(ast.Tuple, ast.List, ast.Load, ast.boolop, ast.cmpop, ast.unaryop),
    *(ast.Add, ast.Sub, ast.Mult, ast.Div, ast.FloorDiv, ast.Mod, ast.Pow, ast.BitAnd),
)
_CONSTANTS = (int, float, str, type(None))
_SEQUENCES = (str, list, tuple)
_TOO_LARGE = 10**limits.RESULT_DIGITS.most


def _items(value: object) -> int:
    """The characters of a string, or the items of a list and of all that it holds."""
    if isinstance(value, list | tuple):
        return len(value) + sum(_items(item) for item in value if isinstance(item, _SEQUENCES))
    return len(value) if isinstance(value, str) else 0


def _bounded(value: Any) -> Any:
    if isinstance(value, int) and abs(value) >= _TOO_LARGE:
        raise limits.RESULT_DIGITS.error("a number")
    return value


def _sum(left: Any, right: Any) -> Any:
    if isinstance(left, _SEQUENCES):
        limits.RESULT_ITEMS.check(_items(left) + _items(right), "a joined list or string")
    return _bounded(left + right)


def _product(left: Any, right: Any) -> Any:
    for sequence, times in ((left, right), (right, left)):
        if isinstance(sequence, _SEQUENCES):
            items = _items(sequence) * operator.index(times)
            limits.RESULT_ITEMS.check(items, "a repeated list or string")
    return _bounded(left * right)


def _power(base: float, exponent: float) -> float:
    if abs(base) > 2**64 or abs(exponent) > 64:
        raise OverflowError("the power is too large")
    return base**exponent


def _remainder(dividend: float, divisor: float) -> float:
    if isinstance(dividend, str):
        raise TypeError("% needs numbers")
    return dividend % divisor


class _ThisThread(threading.local):
    """Making an evaluator costs more than most evaluations, and one cannot serve two threads."""

    def __init__(self) -> None:
        ours = {ast.Add: _sum, ast.Mult: _product, ast.Pow: _power, ast.Mod: _remainder}
        self.evaluator = simpleeval.EvalWithCompoundTypes(simpleeval.DEFAULT_OPERATORS | ours, {})


_THIS_THREAD = _ThisThread()


class Expression:
    """A parsed expression over the `known` names. Calling it with their values evaluates it."""

    def __init__(self, text: str, known: Iterable[str], remembered: int = REMEMBERED) -> None:
        self.text, self.remembered = text, remembered
        try:
            self._tree = ast.parse(text.strip(), mode="eval").body
        except (SyntaxError, ValueError):
            raise UsageError(f"{quoted(text)} is not an expression") from None
        except (RecursionError, MemoryError):  # the parser's two ways to say that it is too deep
            raise limits.EXPRESSION_DEPTH.error(quoted(text)) from None
        nodes = list(self._nodes())
        constants = tuple(node.value for node in nodes if isinstance(node, ast.Constant))
        if not (
            all(isinstance(node, _NODES) for node in nodes)
            and all(isinstance(value, _CONSTANTS) for value in constants)
        ):
            raise UsageError(f"{quoted(text)} may hold only arithmetic and comparisons")
        if any(isinstance(value, int) and value >= _TOO_LARGE for value in constants):
            raise limits.RESULT_DIGITS.error(f"a number in {quoted(text)}")
        self.terms = sum(isinstance(node, ast.expr) for node in nodes)
        self.terms_computed = 0  # so far; a remembered result takes none
        self.names = tuple(sorted({node.id for node in nodes if isinstance(node, ast.Name)}))
        known = dict.fromkeys(known)
        for name in self.names:
            if name not in known:
                raise UsageError(f"{quoted(text)}: {unknown('name', name, known)}")
        # An expression names few parameters, so enumerating a space asks the same thing often.
        self._remembered = functools.lru_cache(remembered)(self._evaluate)

    def __call__(self, values: Mapping[str, Any]) -> Any:
        return self._remembered(*map(values.__getitem__, self.names))

    def conditions(self) -> list["Expression"]:
        """The parts that `and` joins, all of which must hold."""
        if not (isinstance(self._tree, ast.BoolOp) and isinstance(self._tree.op, ast.And)):
            return [self]
        return [Expression(ast.unparse(part), self.names) for part in self._tree.values]

    def __reduce__(self) -> tuple[Any, ...]:
        return Expression, (self.text, self.names, self.remembered)

    def _nodes(self) -> Iterator[ast.AST]:
        level: list[ast.AST] = [self._tree]
        for _ in range(limits.EXPRESSION_DEPTH.most + 1):  # operators are a level of their own
            yield from level
            if not (level := [child for node in level for child in ast.iter_child_nodes(node)]):
                return
        raise limits.EXPRESSION_DEPTH.error(quoted(self.text))

    def _evaluate(self, *values: Any) -> Any:
        self.terms_computed += self.terms
        evaluator = _THIS_THREAD.evaluator
        evaluator.names = names = dict(zip(self.names, values, strict=True))
        try:
            value = evaluator.eval(self.text, self._tree)
        except (
            ArithmeticError,
            TypeError,
            RecursionError,
            UsageError,
            simpleeval.InvalidExpression,
        ) as error:
            raise UsageError(f"{quoted(self.text)} fails at {quoted(names)}: {error}") from None
        # To Python, `a < 8, b < 2` is a tuple, which is true whatever it holds.
        if isinstance(value, list | tuple) and any(isinstance(item, bool) for item in value):
            return all(value)
        return value
