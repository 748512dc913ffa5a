import os
import time
from pathlib import Path

import pytest

from tuner.backends import open_backend
from tuner.backends.compiler import CompileError, Source
from tuner.jit.build import Builder, binary_key, build
from tuner.store.cache import load_binary

pytestmark = pytest.mark.alone

CPU = open_backend("cpu")


@pytest.fixture
def source(tmp_path, monkeypatch):
    """Sources of a function that returns a macro plus a header's constant."""
    monkeypatch.setenv("TUNER_CACHE", str(tmp_path / "cache"))
    folder = tmp_path / "a $folder: with 'quotes'"
    folder.mkdir()
    (folder / "offset.h").write_text("constexpr int kOffset = 100;")
    path = folder / "answer.cpp"
    path.write_text('#include "offset.h"\nextern "C" int answer() { return VALUE + kOffset; }')
    return lambda value: Source(path, (("VALUE", str(value)),), "cpu", CPU.device.arch)


def test_each_source_is_built_once_and_an_error_costs_only_its_own(source):
    with Builder(jobs=1) as builder:
        first, broken, second = (builder.submit(source(v)) for v in (1, "undeclared_name", 2))
        assert builder.submit(source(1)) is first
        with pytest.raises(CompileError, match="undeclared_name"):
            broken.result()
        assert [CPU.load(future.result().code).answer() for future in (first, second)] == [101, 102]


def test_the_cache_serves_a_source_until_a_header_changes(source, tmp_path):
    binary = build(source(1))
    assert load_binary(binary_key(source(1))) == binary
    (entry,) = (tmp_path / "cache").glob("*/*")
    written = entry.stat()
    assert build(source(1)) == binary
    assert entry.stat().st_ino == written.st_ino
    source(1).path.with_name("offset.h").write_text("constexpr int kOffset = 200;")
    assert CPU.load(build(source(1)).code).answer() == 201


def test_closing_does_not_wait_for_a_compiler_that_hangs(source):
    path = source(1).path
    os.mkfifo(path.with_name("silence"))
    path.write_text("#include <silence>")
    with Builder(jobs=1) as builder:
        running, waiting = builder.submit(source(1)), builder.submit(source(2))
        time.sleep(0.5)
    assert isinstance(running.exception(timeout=0), CompileError)
    assert waiting.cancelled()


def test_libraries_that_come_through_one_descriptor_stay_apart(source):
    """A daemon closes all its descriptors, so none can be relied on to stay taken."""
    codes = [build(source(value)).code for value in (1, 2)]
    before = set(Path("/proc/self/fd").iterdir())
    assert [CPU.load(code).answer() for code in codes * 3] == [101, 102] * 3
    assert set(Path("/proc/self/fd").iterdir()) <= before
