"""Compiling works whatever state the application has set up. Each state gets a process."""

import contextlib
import ctypes
import os
import platform
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.toolchains import require_compiler
from tuner.backends.compiler import CompileError, Source
from tuner.core.errors import TunerError
from tuner.jit.build import build

ARCH = "neon" if platform.machine() == "aarch64" else "sse2"
ANSWER = '#include <offset.h>\nextern "C" int answer() { return VALUE + kOffset; }'
APPLICATION = """
import atexit, os, signal, socket, sys, threading
from pathlib import Path
from tuner.backends.compiler import Source
from tuner.jit.build import build

path, vendor, arch, library = sys.argv[1:]

def work():
    Path(library).write_bytes(build(Source(Path(path), (("VALUE", "1"),), vendor, arch)).code)
"""
SHADOWS = """
import platformdirs, random
for name in ("socket", "random", "ninja", "platformdirs", "tuner"):
    Path(name + ".py").write_text("raise SystemExit('shadowed')")
sys.path.insert(0, os.getcwd())
"""
STATES = {
    "a socket timeout": "socket.setdefaulttimeout(0.001)",
    "sockets that never block": "socket.setdefaulttimeout(0)",
    "no executable": "sys.executable = None",
    "an embedding program": "sys.executable = '/bin/false'",
    "odd entries in sys.path": "sys.path += [None, Path('a'), b'b', 'c:d']",
    "sys.path without us": "sys.path[:] = [p for p in sys.path if 'lib/python' in p]",
    "shadowing modules": SHADOWS,
    "Python's variables": "os.environ.update(PYTHONHOME='/absent', PYTHONINSPECT='1')",
    "a Python built for old systems": "vars(os).pop('memfd_create', None)",
    "no PATH": "del os.environ['PATH']",
    "a deleted working folder": "os.mkdir('gone'); os.chdir('gone'); os.rmdir('../gone')",
    "a missing temporary folder": "os.environ['TMPDIR'] = '/absent'",
    "ignored signals": "signal.signal(signal.SIGCHLD, signal.SIG_IGN)",
    "blocked signals": "signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())",
    "closed standard streams": "os.closerange(0, 3); sys.stdout = sys.stderr = None",
    "an exit handler": "atexit.register(work); sys.exit()",
}
ASCII_LOCALE = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}


@pytest.fixture(autouse=True)
def folders(tmp_path, monkeypatch, pytestconfig):
    (tmp_path / "temporary").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "temporary"))
    monkeypatch.setenv("TUNER_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("PYTHONPATH", str(pytestconfig.rootpath))
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.chdir(tmp_path)


def write_source(folder, text=ANSWER):
    folder.mkdir(exist_ok=True)
    (folder / "offset.h").write_text("constexpr int kOffset = 100;")
    (folder / "answer.cpp").write_text(text)
    return Source(folder / "answer.cpp", (("VALUE", "1"),), "cpu", ARCH)


def start(source, library, state="", variables=None, vendor="cpu", arch=ARCH):
    program = f"{APPLICATION}\n{state}\nwork()"
    command = [sys.executable, "-c", program, source.path, vendor, arch, library]
    return subprocess.Popen(command, env=os.environ | (variables or {}))


def answer_of(binary, tmp_path):
    (library := tmp_path / f"{binary.digest}.so").write_bytes(binary.code)
    return ctypes.CDLL(library).answer()


def write_script(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)


@pytest.mark.parametrize("state", STATES)
def test_it_compiles_and_leaves_no_temporary_file(state, tmp_path):
    source, library = write_source(tmp_path / "source"), tmp_path / "answer.so"
    assert start(source, library, STATES[state]).wait(120) == 0
    assert ctypes.CDLL(library).answer() == 101
    assert not list((tmp_path / "temporary").iterdir())


@pytest.mark.parametrize(
    ("vendor", "arch"), [("cpu", ARCH), ("nvidia", "sm_80"), ("amd", "gfx1151")]
)
def test_any_bytes_may_be_in_a_path_in_an_ascii_locale(vendor, arch, tmp_path):
    require_compiler(vendor)
    kernel = '#include "offset.h"\nextern "C" __global__ void answer(int* out) { *out = kOffset; }'
    folder = tmp_path / os.fsdecode(b"caf\xc3\xa9 caf\xe9")
    source = write_source(folder, ANSWER if vendor == "cpu" else kernel)
    state = f"{STATES['no executable']}\n{STATES['ignored signals']}"
    assert start(source, tmp_path / "out", state, ASCII_LOCALE, vendor, arch).wait(120) == 0
    assert (tmp_path / "out").read_bytes().startswith(b"\x7fELF")


def test_an_error_in_another_encoding_is_still_a_compile_error(tmp_path):
    source = write_source(tmp_path / "two\nlines")
    source.path.write_bytes(b"#error caf\xe9 is closed")
    with pytest.raises(CompileError, match="is closed"):
        build(source)


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_an_interrupted_compile_leaves_no_file_even_beside_a_fork(ending, tmp_path):
    os.mkfifo(tmp_path / "silence")
    source = write_source(tmp_path, "#include <silence>")
    # The fork holds a copy of every descriptor, and lives until the test closes the pipe.
    fork_later = (
        "def fork():\n"
        "    pipe = open('forked')\n"
        "    if os.fork() == 0: pipe.read(); os._exit(0)\n"
        "    Path('ready').touch()\n"
        "threading.Thread(target=fork, daemon=True).start()"
    )
    os.mkfifo("forked")
    process = start(source, tmp_path / "out", fork_later)
    with Path("silence").open("w"), Path("forked").open("w"):  # each waits for its reader
        assert soon(Path("ready").exists)
        assert list(Path("temporary").iterdir())
        process.send_signal(ending)
        assert process.wait(60) == -ending
        assert soon(lambda: not list(Path("temporary").iterdir()))


def soon(condition):
    deadline = time.monotonic() + 30
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return condition()


def test_cxx_may_hold_a_launcher_and_flags_which_tell_binaries_apart(tmp_path, monkeypatch):
    source = write_source(tmp_path, 'extern "C" int answer() { return EXTRA; }')
    write_script(tmp_path / "a launcher", 'touch "$0.used"; exec "$@"')
    for extra in (1, 2):
        monkeypatch.setenv("CXX", f"'./a launcher' c++ -DEXTRA={extra}")
        assert answer_of(build(source), tmp_path) == extra
    assert (tmp_path / "a launcher.used").exists()


def test_a_cxx_that_is_not_found_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", "absent-launcher c++")
    with pytest.warns(RuntimeWarning, match="CXX.*absent-launcher"):
        assert answer_of(build(write_source(tmp_path)), tmp_path) == 101


def test_without_a_compiler_the_cache_serves_only_the_same_source_and_target(tmp_path, monkeypatch):
    source = write_source(tmp_path / "source")
    binary = build(source)
    write_script(tmp_path / "launcher", 'exec "$@"')
    monkeypatch.setenv("PATH", str(tmp_path / "empty"))
    assert build(source) == binary
    moved = shutil.copytree(source.path.parent, tmp_path / "moved") / source.path.name
    assert build(Source(moved, source.defines, "cpu", ARCH)) == binary
    with monkeypatch.context() as patch:
        patch.setenv("CXX", f"{tmp_path}/launcher c++")
        assert build(source) == binary

    def is_refused(source):
        with contextlib.suppress(TunerError):
            return not build(source)
        return True

    assert is_refused(Source(source.path, (("VALUE", "2"),), "cpu", ARCH))
    assert is_refused(Source(source.path, source.defines, "cpu", "avx512"))
    with monkeypatch.context() as patch:
        patch.setenv("CXX", "c++ -DOTHER")
        assert is_refused(source)
    source.path.with_name("offset.h").write_text("constexpr int kOffset = 200;")
    with pytest.raises(TunerError, match=r"no C\+\+ compiler"):
        build(source)


@pytest.mark.parametrize(
    ("vendor", "arch", "removal"),
    [
        ("nvidia", "sm_80", "sys.modules['cuda.bindings'] = None"),
        ("amd", "gfx1151", "os.environ['ROCM_PATH'] = '/absent'"),
    ],
)
def test_a_warm_cache_serves_a_gpu_without_its_compiler(vendor, arch, removal, tmp_path):
    require_compiler(vendor)
    source = write_source(tmp_path, 'extern "C" __global__ void answer() {}')
    binary = build(Source(source.path, source.defines, vendor, arch))
    assert start(source, tmp_path / "out", removal, None, vendor, arch).wait(120) == 0
    assert (tmp_path / "out").read_bytes() == binary.code


def test_a_source_that_is_edited_while_it_compiles_is_not_cached(tmp_path, monkeypatch):
    source = write_source(tmp_path / "source")
    edit = f"echo 'constexpr int kOffset = 200;' > {tmp_path}/source/offset.h"
    write_script(tmp_path / "editor", f'[ "$2" = --version ] || {edit}; exec "$@"')
    with monkeypatch.context() as patch:
        patch.setenv("CXX", f"{tmp_path}/editor c++")
        assert answer_of(build(source), tmp_path) == 201
    assert answer_of(build(write_source(tmp_path / "source")), tmp_path) == 101
