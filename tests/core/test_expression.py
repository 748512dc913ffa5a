import pickle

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
        ("tiles = 3", "is not an expression"),
        ("", "is not an expression"),
        ("tile > 3", "did you mean 'tiles'"),
    ],
)
def test_anything_else_is_refused_before_it_runs(text, message):
    with pytest.raises(UsageError, match=message):
        Expression(text, VALUES)


@pytest.mark.parametrize(
    "text", ["tiles / zero", "9 ** 9 ** 9", "arch < 3", "arch * 10 ** 12", "'%9999999999d' % 1"]
)
def test_a_failure_names_the_expression(text):
    with pytest.raises(UsageError, match="fails at"):
        Expression(text, VALUES)(VALUES)
