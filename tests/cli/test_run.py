"""`tune run`, in processes of its own."""

import json
import re
import signal
import subprocess
import sys

from click.testing import CliRunner

from tuner.cli.main import main
from tuner.core.workload import parse_shape, read_workload

MODEL = """
import torch

def attend():
    rows = torch.ones(1, 2, 5, 8)
    torch.nn.functional.scaled_dot_product_attention(rows, rows, rows)
"""
SHAPE = "batch=1,heads=2,q_len=5,head_dim=8,dtype=fp32"


def run(folder, script, *flags, arguments=()):
    (folder / "beside.py").write_text(MODEL)
    (folder / "script.py").write_text(f"from beside import attend\n{script}")
    command = [sys.executable, "-m", "tuner", "run", *flags, folder / "script.py", *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


def test_a_script_runs_as_under_python_and_the_table_follows_its_threads(tmp_path):
    script = """if __name__ == "__main__":
        import os, sys, threading
        print("\\x1b[1m", sys.argv[1:], flush=True)
        attend()
        if not os.fork():
            sys.exit()
        os.wait()
        threading.Thread(target=lambda: (threading.main_thread().join(), attend())).start()
        sys.exit(7)
    """
    shapes = tmp_path / "shapes.csv"
    ended = run(tmp_path, script, "--record", shapes, arguments=["--json", "-h", "a b"])
    assert (ended.returncode, ended.stdout) == (7, "\x1b[1m ['--json', '-h', 'a b']\n")
    header, row, *_, command = ended.stderr.splitlines()
    assert header.split() == ["calls", "problem", "operation", "kernel", "source"]
    assert " ".join(row.split()) == "2 b1 h2 q5 k5 d8 fp32 forward torch untuned"
    assert ended.stderr.count("operation") == 1
    assert parse_shape(command.partition("--shape ")[2]) == parse_shape(SHAPE)
    assert read_workload(shapes) == [parse_shape(f"{SHAPE},weight=2")]


def test_the_script_stays_main_for_its_exit_handlers_and_for_spawned_workers(tmp_path):
    script = """class Config: pass
if __name__ == "__main__":
    import atexit, multiprocessing, os, pickle
    atexit.register(lambda: print(type(pickle.loads(pickle.dumps(Config()))).__name__))
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(pool.apply(isinstance, (Config(), Config)), os.path.isabs(__file__))
    """
    ended = run(tmp_path, script)
    assert (ended.returncode, ended.stdout.split()) == (0, ["True", "True", "Config"])


def test_exit_handlers_can_see_that_the_script_failed(tmp_path):
    script = "import atexit, sys; atexit.register(lambda: print(sys.last_type.__name__)); 1 / 0"
    assert run(tmp_path, script).stdout == "ZeroDivisionError\n"


def test_a_failure_keeps_its_traceback_and_json_has_standard_output_to_itself(tmp_path):
    ended = run(tmp_path, "attend(); print('hello'); open('/no/such/file')", "--json")
    assert ended.returncode == 1
    assert all(text in ended.stderr for text in ("hello", "Traceback", "FileNotFoundError"))
    assert re.findall(r'File "(.*)", line', ended.stderr) == [str(tmp_path / "script.py")]
    document = json.loads(ended.stdout)
    assert [(row["kernel"], row["calls"]) for row in document["rows"]] == [("torch", 1)]
    assert len(document["commands"]) == 1


def test_ctrl_c_ends_it_as_it_ends_python_and_loses_no_record(tmp_path):
    ended = run(tmp_path, "attend(); raise KeyboardInterrupt", "--record", tmp_path / "shapes.csv")
    assert ended.returncode == -signal.SIGINT
    assert read_workload(tmp_path / "shapes.csv") == [parse_shape(SHAPE)]


def test_bad_paths_are_refused_before_the_script_runs(tmp_path):
    (script := tmp_path / "script.py").write_text("raise SystemExit(9)")
    for arguments, message in (
        ([tmp_path / "absent.py"], "does not exist"),
        (["--record", tmp_path, script], "it is a folder"),
    ):
        result = CliRunner().invoke(main, ["run", *map(str, arguments)])
        assert (result.exit_code, message in result.output) == (2, True)
