import contextlib
import json
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from tests.jit.errands import Errands
from tuner.core.errors import UsageError
from tuner.jit.child import Child, ChildDied, ChildTimeout

pytestmark = pytest.mark.alone


@pytest.fixture
def child():
    with contextlib.closing(Child(Errands, 10)) as child:
        yield child


def end_soon(process_ids):
    def is_running(process_id):
        with contextlib.suppress(OSError):
            return Path(f"/proc/{process_id}/stat").read_text().rpartition(") ")[2][0] != "Z"
        return False

    deadline = time.monotonic() + 10
    while any(map(is_running, process_ids)) and time.monotonic() < deadline:
        time.sleep(0.02)
    return not any(map(is_running, process_ids))


def test_the_object_keeps_its_state_through_errors(child):
    assert child.call("add", 1, timeout_s=30) == 11
    with pytest.raises(UsageError, match="ours"):
        child.call("fail", UsageError("ours"), timeout_s=30)
    with pytest.raises(RuntimeError, match="JSONDecodeError: foreign"):
        child.call("fail", json.JSONDecodeError("foreign", "", 0), timeout_s=30)
    assert child.call("add", 1, timeout_s=30) == 12
    assert not child.call("has_imported", "torch", timeout_s=30)


def test_a_failure_to_construct_is_raised_by_the_call():
    with contextlib.closing(Child(Errands, "ten")) as child, pytest.raises(ValueError, match="ten"):
        child.call("add", 1, timeout_s=30)


def test_a_crash_gives_the_signal_and_the_last_words_and_ends_helpers(child):
    process_ids = child.call("start_helper", timeout_s=30)
    with pytest.raises(ChildDied, match=r"Segmentation fault.*about to crash"):
        child.call("crash", timeout_s=30)
    assert end_soon(process_ids)


def test_a_hang_ends_at_the_deadline_with_its_helpers(child):
    process_ids = child.call("start_helper", timeout_s=30)
    with pytest.raises(ChildTimeout):
        child.call("hang", timeout_s=0.2)
    assert end_soon(process_ids)


PARENT = """
import sys
sys.path.insert(0, {root!r})
with open({log!r}, "a") as log:
    log.write("ran")
from tests.jit.errands import Errands
from tuner.jit.child import Child

child = Child(Errands)
print(*child.call("start_helper", timeout_s=30), flush=True)
child.call("hang", timeout_s=100)
"""


def test_a_hung_child_dies_with_a_killed_parent_whose_script_it_never_ran(tmp_path, pytestconfig):
    script, log = tmp_path / "parent.py", tmp_path / "log"
    script.write_text(PARENT.format(root=str(pytestconfig.rootpath), log=str(log)))
    with subprocess.Popen([sys.executable, script], stdout=subprocess.PIPE) as parent:
        process_ids = [int(word) for word in parent.stdout.readline().split()]
        time.sleep(0.2)
        parent.kill()
    assert len(process_ids) == 2
    assert end_soon(process_ids)
    assert log.read_text() == "ran"


def test_a_child_dies_with_a_guard_that_is_killed_outright():
    before = set(psutil.Process().children())
    with contextlib.closing(Child(Errands)) as other:
        other.call("__repr__", timeout_s=60)
        (guard,) = set(psutil.Process().children()) - before
        (worker,) = guard.children()
        guard.kill()
        assert end_soon([worker.pid])


def test_closing_leaves_no_descriptor_open():
    before = set(Path("/proc/self/fd").iterdir())
    Child(Errands).close()
    assert set(Path("/proc/self/fd").iterdir()) <= before
