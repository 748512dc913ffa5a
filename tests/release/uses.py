"""What a user does with a release's files. `freeze` notes the outcomes, and tests repeat them."""

import contextlib
import functools
import json
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import torch

import tuner
from tests.release import product

HERE = Path(__file__).parent
RELEASES = sorted(path.parent for path in HERE.glob("*/expected"))

# One variant serves nearly everything here, so that few kernels are compiled.
SHAPE = "batch=2,heads=4,q_len=64,head_dim=32,dtype=fp32,mask=bias"
PROGRAM = "--quick --space program/engine.toml"
INTERRUPTED = {"workload": "shapes.csv", "shape": SHAPE, "kernel": "cpu", "device": "cpu"}

# In these, {cpu}, {by_rows} and {engine} are the runs of those spaces, and {lookup} is tuned/'s.
AS_THEY_CAME = {
    "tune": f"--quick --device cpu --shape {SHAPE} --trials 2 --out new"
    " --space kernel/rows.toml --kernel by_rows --kernel cpu",
    "tune a program": f"{PROGRAM} --out new",
    "report": "report {engine}",
    "show": "show h100.json {lookup}",
    "show --diff": "show --diff {lookup} {lookup}",
    "show --diff of two devices": "show --diff h100.json {lookup}",
    "show --check": "show --check interrupted",
    "show --check with a user's kernel": "show --check tuned",
    "merge": "merge tuned interrupted --out merged/all.json",
    "export": "export h100.json tuned",
    "export --format source": "export h100.json --format source --out source",
    "reproduce a program": "reproduce {engine} --space program/engine.toml",
    "reproduce on another device": "reproduce h100.json --device cpu",
}
AS_THIS_MACHINES = {
    "show what serves": "show",
    "reproduce": "reproduce {cpu}",
    "bench": f"bench --device cpu --shape {SHAPE} --budget 0.1",
    "doctor": "doctor",
}
REFUSED = {
    "an unknown flag": "--no-such-flag",
    "an unknown command": "no-such-command",
    "an impossible shape": f"--quick --device cpu --shape {SHAPE},kv_heads=3",
    "a missing workload": "bench --workload missing.csv",
    "a missing run": "report missing",
    "a missing lookup file": "show missing.json",
    "a merge of two devices": "merge h100.json tuned --out merged.json",
    "an export over another file": "export h100.json --out shapes.csv",
    "a program's run without its space": "reproduce {engine}",
    "a program that always fails": "--quick --space failing.toml --trials 1 --out new",
    "a claim that no longer holds": "reproduce {engine} --space failing.toml",
}


@dataclass(frozen=True)
class Outcome:
    folder: Path
    status: int
    stdout: str
    stderr: str

    @property
    def document(self):
        assert self.stdout, self.stderr
        return json.loads(self.stdout)


def read_json(path):
    return json.loads(path.read_text(encoding="utf-8"))


def read_lines(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def update_json(path, **changes):
    path.write_text(json.dumps(read_json(path) | changes))


def places(folder):
    manifests = folder.glob("tuned/runs/*/manifest.json")
    runs = {read_json(path)["spaces"][0]["kernel"]: path.parent for path in manifests}
    (lookup,) = folder.glob("tuned/*.json")
    (interrupted,) = folder.glob("interrupted/runs/*")
    found = runs | {"lookup": lookup, "interrupted": interrupted}
    return {name: path.relative_to(folder) for name, path in found.items()}


def _once(method):
    """Several tests look at one outcome, which may take seconds."""

    @functools.wraps(method)
    def remembering(self, *arguments):
        key = (method.__name__, *arguments)
        if key not in self._outcomes:
            self._outcomes[key] = method(self, *arguments)
        return self._outcomes[key]

    return remembering


class Uses:
    """Each use works in a copy of its own of the release's folder."""

    def __init__(self, release, scratch):
        self.release, self.places = release, places(release)
        self._scratch, self._outcomes = scratch, {}

    @contextlib.contextmanager
    def copy(self):
        folder = Path(tempfile.mkdtemp(dir=self._scratch))
        shutil.copytree(self.release, folder, dirs_exist_ok=True)
        with product.working_in(folder):
            yield folder

    @_once
    def command(self, name):
        words = (AS_THEY_CAME | AS_THIS_MACHINES | REFUSED)[name].format(**self.places).split()
        with self.copy() as folder:
            if name in AS_THIS_MACHINES:
                self._relabel(folder)
                shutil.copytree("tuned", "results")
                Path("results/damaged.json").write_text("{")  # so that `doctor` has a fault to list
            if name in REFUSED:
                _write_program("failing.toml", "exit 1")
            done = product.command(*words, "--json")
        return Outcome(folder, done.exit_code, done.stdout, done.stderr)

    def new_run(self, name):
        outcome = self.command(name)
        return outcome.folder / outcome.document["run"]

    def _relabel(self, folder):
        """Files serve, resume and are measured again only on the device and sources that they name.

        So the copies take those facts from a run that was just made here, and keep all the rest.
        """
        here = read_json(self.new_run("tune") / "manifest.json")
        for path in (*folder.glob("tuned/*.json"), *folder.glob("interrupted/*.json")):
            update_json(path, device=here["device"])
        for name in ("cpu", "interrupted"):
            update_json(
                folder / self.places[name] / "manifest.json",
                device=here["device"],
                versions=here["versions"],
                spaces=[space for space in here["spaces"] if space["kernel"] == "cpu"],
            )

    @_once
    def resumed(self):
        with self.copy() as folder:
            self._relabel(folder)
            return tuner.tune(quick=True, **INTERRUPTED, out="interrupted", trials=2, resume=True)

    @_once
    def resumed_program(self):
        """Without its final, as a kill leaves it. A request's hash takes in the space's path."""
        first = self.command("tune a program")
        request = read_json(self.new_run("tune a program") / "manifest.json")["request"]
        run = first.folder / self.places["engine"]
        update_json(run / "manifest.json", request=request)
        (run / "finals.jsonl").write_text("")
        with product.working_in(first.folder):
            return tuner.tune(quick=True, space="program/engine.toml", out="tuned", resume=True)

    def returned(self, name):
        if name == "explain":
            with self.copy():
                return tuner.explain(*torch.ones(3, 1, 2, 8, 16))
        return {"tune": self.resumed, "tune a program": self.resumed_program}[name]()

    @_once
    def application(self):
        """In a process of its own, since nothing undoes `tuner.use`."""
        with self.copy() as folder:
            self._relabel(folder)
            printed = product.output_of(sys.executable, "application.py", self.places["lookup"])
        return Outcome(folder, 0, printed, "")

    def report(self, name):
        if name == "engine":
            return (self.command("report").folder / self.places[name] / "report.md").read_text(
                "utf-8"
            )
        with self.copy() as folder:
            done = product.command("report", self.places[name])
        assert done.exit_code == 0, done.output
        return (folder / self.places[name] / "report.md").read_text("utf-8")

    def status_after_ctrl_c(self):
        with self.copy() as folder:
            _write_program("endless.toml", "touch started; sleep 600")
            words = [sys.executable, "-m", "tuner", "--quick", "--space", "endless.toml"]
            return signalled(words, (folder / "started").exists, signal.SIGINT)

    def argument_struct(self):
        return json.loads(self._built("arguments.cpp", f"-I{product.KERNEL_HEADERS}"))

    def header_program(self):
        return self._built("select.cpp", f"-I{self.command('export').folder}")

    def source_program(self):
        source = self.command("export --format source").folder / "source"
        folders = (source, HERE, product.RUNTIME_STAND_IN.parent)
        parts = [word for path in sorted(source.glob("*.cu")) for word in ("-include", path)]
        return self._built("launch.cpp", *(f"-I{folder}" for folder in folders), *parts)

    def _built(self, name, *flags):
        with self.copy():
            product.output_of("c++", "-std=c++17", *flags, f"cpp/{name}", "-o", "built")
            return product.output_of("./built")


def signalled(words, is_ready, number):
    """The exit status of a command that gets this signal as soon as `is_ready()`."""
    with subprocess.Popen(words, stderr=subprocess.DEVNULL) as process:
        try:
            while not is_ready():
                assert process.poll() is None, "it ended before it could be interrupted"
                time.sleep(0.001)
        finally:
            process.send_signal(number)
    return process.returncode


def _write_program(name, script):
    """The release's program space, with this script as its program."""
    Path("engine.sh").write_text(script)
    shutil.copy("program/engine.toml", name)
