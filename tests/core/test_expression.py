import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tuner.core.errors import UsageError
from tuner.core.expression import Expression

VALUES = {"tiles": 32, "nstages": 3, "arch": "sm_90", "zero": 0}


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("tiles * nstages <= 128", True),
        ("  16 < tiles < 32", False),
        ("tiles // nstages + tiles % nstages - 2 ** nstages", 4),
        ("tiles & (tiles - 1) == 0", True),
        ("arch in ('sm_80', 'sm_90') and not zero", True),
        ("zero == 0 or tiles / zero > 1", True),
        ("tiles if nstages in [1, 2] else -tiles", -32),
        ("[zero, zero] == [0] * 2 and (1,) + (2,) == (1, 2)", True),
        ("arch == 'sm_' + '90'", True),
        ("(2 ** 64) ** 64 // 2 ** 64 % 7", pow(2, 4032, 7)),
        pytest.param("+".join(["tiles"] * 150), 4800, id="a long sum"),
        pytest.param(f"tiles in {list(range(5000))}", True, id="a long list"),
    ],
)
def test_arithmetic_and_comparisons(text, value):
    expression = Expression(text, VALUES)
    assert expression(VALUES) == value
    assert pickle.loads(pickle.dumps(expression))(VALUES) == value


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("print(tiles)", "only arithmetic"),
        ("tiles.real", "only arithmetic"),
        ("arch[0]", "only arithmetic"),
        ("[t for t in arch]", "only arithmetic"),
        ("1 << tiles", "only arithmetic"),
        ("b'%999999999d' % tiles", "only arithmetic"),
        ("1j", "only arithmetic"),
        ("tiles = 3", "is not an expression"),
        ("", "is not an expression"),
        ("tile > 3", "did you mean 'tiles'"),
    ],
)
def test_anything_else_is_refused_before_it_runs(text, message):
    with pytest.raises(UsageError, match=message):
        Expression(text, VALUES)


@pytest.mark.parametrize(("a", "b"), [(1, 1), (9, 1), (1, 9)])
def test_conditions_joined_by_commas_must_all_hold(a, b):
    assert Expression("a < 8, b < 2", "ab")({"a": a, "b": b}) is (a == b)


@pytest.mark.parametrize(
    "text",
    [
        *("tiles / zero", "9 ** 9 ** 9", "arch < 3", "'%9999999999d' % 1", "arch * arch"),
        *("arch * 10 ** 12", "99999 * [zero]", "[[[zero] * 99] * 99] * 99", "[arch * 99] * 99"),
        *("[0] * 999 + [0] * 999", "(2 ** 64) ** 64 * (2 ** 64) ** 64", "(9 ** 64) ** 64"),
    ],
)
def test_a_failure_names_the_expression(text):
    with pytest.raises(UsageError, match="fails at"):
        Expression(text, VALUES)(VALUES)


def test_threads_do_not_see_each_others_values():
    expression, interval = Expression("+".join(["x"] * 50), ["x"]), sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as threads:
            sums = list(threads.map(expression, ({"x": x} for x in range(400))))
    finally:
        sys.setswitchinterval(interval)
    assert sums == [50 * x for x in range(400)]
