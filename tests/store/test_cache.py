import subprocess
import sys

import pytest

from tuner.backends.compiler import Binary, Resources
from tuner.store.cache import cache_key, has_passed, load_binary, note_passed, save_binary

BINARY = Binary(b"\x7fELF\n\x00" * 100, Resources(registers=40, remark="two\nlines"))
KEY = cache_key("a kernel")


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TUNER_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_what_was_saved_comes_back_and_nothing_else_does():
    assert load_binary(KEY) is None
    save_binary(KEY, BINARY)
    assert load_binary(KEY) == BINARY
    assert not has_passed(KEY)
    note_passed(KEY)
    assert has_passed(KEY)
    assert cache_key("ab", "c") != cache_key("a", "bc")


@pytest.mark.parametrize(
    "damage", [lambda raw: b"", lambda raw: raw[:-1], lambda raw: raw[:-1] + b"!"]
)
def test_a_damaged_entry_is_a_miss_until_it_is_saved_again(cache, damage):
    save_binary(KEY, BINARY)
    note_passed(KEY)
    for path in cache.glob("*/*"):
        path.write_bytes(damage(path.read_bytes()))
    assert load_binary(KEY) is None
    assert not has_passed(KEY)
    save_binary(KEY, BINARY)
    assert load_binary(KEY) == BINARY


def test_an_entry_under_another_key_is_a_miss(cache):
    save_binary(KEY, BINARY)
    (path,) = cache.glob("*/*")
    path.rename(path.with_name(cache_key("another")))
    assert load_binary(cache_key("another")) is None


def test_a_cache_that_cannot_be_written_only_misses(cache):
    cache.write_text("a file where the folder should be")
    save_binary(KEY, BINARY)
    assert load_binary(KEY) is None


WRITER = """
import resource, signal, sys
from tuner.backends.compiler import Binary, Resources
from tuner.store.cache import load_binary, save_binary

key, fill, limit = sys.argv[1], sys.argv[2].encode(), int(sys.argv[3])
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
for _ in range(20):
    save_binary(key, Binary(fill * 200_000, Resources()))
    assert load_binary(key) is not None
"""


def _writer(fill, limit_bytes):
    return subprocess.Popen([sys.executable, "-B", "-c", WRITER, KEY, fill, str(limit_bytes)])


def test_processes_that_write_one_entry_never_see_half_of_it(cache):
    writers = [_writer(fill, 2**30) for fill in "abcd"]
    assert [writer.wait() for writer in writers] == [0] * 4
    assert load_binary(KEY).code in [fill.encode() * 200_000 for fill in "abcd"]
    assert len(list(cache.glob("*/*"))) == 1


def test_a_write_that_runs_out_of_room_keeps_the_old_entry(cache):
    save_binary(KEY, BINARY)
    assert _writer("a", limit_bytes=1000).wait() == 0
    assert load_binary(KEY) == BINARY
    assert len(list(cache.glob("*/*"))) == 1
