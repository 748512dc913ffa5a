import os
import subprocess
import sys
import threading

from tuner.core import forks


def test_forks_during_a_compile_a_check_and_after_openmp_are_served(tmp_path, pytestconfig):
    variables = {
        "TUNER_CACHE": str(tmp_path / "cache"),
        "TMPDIR": str(tmp_path),
        "PYTHONPATH": str(pytestconfig.rootpath),
    }
    command = [sys.executable, "-m", "tests.runtime.forking"]
    done = subprocess.run(
        command, cwd=tmp_path, env=os.environ | variables, timeout=300, check=False
    )
    assert done.returncode == 0


def test_a_fork_waits_for_a_delay_and_finds_a_held_lock_free():
    lock, steps = forks.lock(), []
    started, forked = threading.Event(), threading.Event()

    def work():
        with lock:
            with forks.delayed():
                started.set()
                forked.wait(0.2)
                steps.append("whole")
            forked.wait(60)

    thread = threading.Thread(target=work)
    thread.start()
    started.wait()
    if (process := os.fork()) == 0:
        os._exit(not (steps == ["whole"] and lock.acquire(blocking=False)))
    forked.set()
    thread.join()
    assert os.waitpid(process, 0)[1] == 0
