import itertools
from pathlib import Path

import pytest

from tests.devices import H100, T4
from tuner.core.config import Config
from tuner.core.errors import UsageError
from tuner.core.problem import Problem
from tuner.core.space import facts, parse_space, read_space
from tuner.core.target import read_users_space

TEXT = """\
constraints = ["tiles * nstages <= 128", "tiles <= head_dim", "nthreads > 64 or nstages == 1"]

[parameters]
nthreads = [64, 128, 256]
tiles = [16, 32, 64, 128]
nstages = [1, 2, 4, 2]

[[start]]
when = "arch == 'sm_90'"
nthreads = 256

[[start]]
tiles = 32
"""
PROBLEM = Problem(1, 1, 64, 64)


def test_configs_are_the_combinations_that_meet_the_constraints():
    expected = [
        Config(nthreads=n, tiles=t, nstages=s)
        for n, t, s in itertools.product([64, 128, 256], [16, 32, 64], [1, 2, 4])
        if t * s <= 128 and (n > 64 or s == 1)
    ]
    assert list(parse_space(TEXT, Path("s.toml")).configs(facts(PROBLEM, H100))) == expected


def test_starting_points_follow_the_device():
    space = parse_space(TEXT, Path("s.toml"))
    assert space.starting_points(facts(PROBLEM, H100)) == [Config(nthreads=256), Config(tiles=32)]
    assert space.starting_points(facts(PROBLEM, T4)) == [Config(tiles=32)]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_space_saved_on_windows_opens(tmp_path, encoding):
    (tmp_path / "s.toml").write_bytes(TEXT.replace("\n", "\r\n").encode(encoding))
    assert read_space(tmp_path / "s.toml").text == TEXT


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", r"\[parameters\] is missing"),
        ("[parameters]\na = [1,\n", "line|end of document"),
        ("[paramters]\na = [1]", "did you mean 'parameters'"),
        ("[parameters]\na = 1", "parameter a must be a list"),
        ("[parameters]\na = []", "parameter a must be a list"),
        ("[parameters]\na = [nan]", "parameter a .* not finite"),
        ("[parameters]\nheads = [1]", "'heads' cannot be a parameter's name"),
        ("[parameters]\na = [1]\nconstraints = ['a']", "must stand above"),
        ("constraints = 'a > 1'\n[parameters]\na = [1]", "must be a list of expressions"),
        ("constraints = ['b > 1']\n[parameters]\na = [1]", "unknown name 'b'"),
        ("[parameters]\na = [1]\n[[start]]\na = 2", r"which \[parameters\] does not list"),
    ],
)
def test_a_bad_space_is_refused_with_the_cause(text, message):
    with pytest.raises(UsageError, match=f"^s.toml: .*({message})"):
        parse_space(text, Path("s.toml"))


def test_a_huge_space_is_refused_with_its_size(tmp_path):
    path = tmp_path / "s.toml"
    path.write_text("[kernel]\n[parameters]\n" + "".join(f"p{i} = [1, 2]\n" for i in range(40)))
    with pytest.raises(UsageError, match=r"^s\.toml: .*1,099,511,627,776"):
        read_users_space(path)
