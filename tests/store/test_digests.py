from dataclasses import fields, replace

import pytest

from tuner.backends.compiler import Binary, Resources
from tuner.backends.plan import Launch, Plan, TensorMap
from tuner.store.digests import fingerprint, plan_digest

VIEW = TensorMap("query", 64, 128)
FIRST = Launch("attention", 384, (132, 1, 1), 4096, (VIEW,), (4,), cluster=2, overlap=True)
PLAN = Plan((FIRST, Launch("merge", 128, integers=(2, 1))), workspace_bytes=512)


def test_the_digests_are_those_that_files_hold():
    """Release 0.1 made these from `repr`. If they change, every stored entry turns stale."""
    assert plan_digest(PLAN) == "bdf55ba8304eaec1"
    assert fingerprint("hopper", Binary(b"code", Resources()), PLAN) == "e81b1e01f17fefa9"


def other(value):
    if isinstance(value, bool):
        return not value
    if isinstance(value, tuple):
        return value[:-1] if value else (1,)
    return value + ("x" if isinstance(value, str) else 1)


@pytest.mark.parametrize(
    ("part", "name"),
    [(part, field.name) for part in (PLAN, FIRST, VIEW) for field in fields(part)],
    ids=lambda value: value if isinstance(value, str) else type(value).__name__,
)
def test_every_field_of_a_plan_is_in_its_digest(part, name):
    """A new field fails here until `plan_text` spells it out where it is not at its default."""
    changed = replace(part, **{name: other(getattr(part, name))})
    if part is VIEW:
        changed = replace(FIRST, tensor_maps=(changed,))
    if part is not PLAN:
        changed = replace(PLAN, launches=(changed, PLAN.launches[1]))
    assert plan_digest(changed) != plan_digest(PLAN)
