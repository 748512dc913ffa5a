import dataclasses
import json
import re
import subprocess
import tracemalloc
from pathlib import Path

import pytest

from tests.devices import H100
from tuner.core import limits, target
from tuner.core.errors import UsageError
from tuner.core.problem import Problem
from tuner.core.space import parse_space, read_space
from tuner.core.target import read_users_space
from tuner.core.text import read_text
from tuner.core.workload import read_workload
from tuner.families.stand_ins import stand_in
from tuner.families.user import read_kernel
from tuner.jobs.program.spec import read_spec
from tuner.search.subject import Rejected

HEADER = "batch,heads,q_len,head_dim\n"
ONE = "a = [1, 2]"
MILLION = "\n".join(f"{name} = {list(range(100))}" for name in "abc")


def toml(parameters=ONE, rules=(), tail="", **command):
    command = {"run": ["echo", "{a}"], "metric": "(.)", "goal": "max"} | command
    table = "\n".join(f"{key} = {json.dumps(value)}" for key, value in command.items())
    return (
        f"constraints = {json.dumps(rules)}\n[parameters]\n{parameters}\n[command]\n{table}\n{tail}"
    )


def fixed(count):
    return "".join(f"\np{i} = [1]" for i in range(count))


def spec(folder, text):
    (folder / "s.toml").write_text(text)
    return read_spec(read_users_space(folder / "s.toml"))


def test_the_manual_states_every_limit():
    manual = (Path(__file__).parents[2] / "docs/formats.md").read_text().partition("## Limits")[2]
    for limit in vars(limits).values():
        if isinstance(limit, limits.Limit):
            stated = f"{limit.most >> 20} MiB" if limit.unit == "bytes" else f"{limit.most:,}"
            assert re.search(rf"\| {stated}( |$)", manual, re.MULTILINE), limit


@pytest.mark.parametrize("read", [read_text, read_workload, read_space])
def test_a_huge_or_endless_file_is_refused_unread(tmp_path, read):
    (tmp_path / "link").symlink_to("/dev/zero")
    with (tmp_path / "huge").open("wb") as file:
        file.truncate(2 * 10**9)
    tracemalloc.start()
    try:
        with pytest.raises(UsageError, match="link: it is a device"):
            read(tmp_path / "link")
        with pytest.raises(UsageError, match=r"huge is over the limit of [\d,]+ bytes"):
            read(tmp_path / "huge")
        assert tracemalloc.get_traced_memory()[1] < 10**6
    finally:
        tracemalloc.stop()


def test_an_endless_pipe_is_refused():
    with (
        subprocess.Popen(["yes"], stdout=subprocess.PIPE) as writer,
        pytest.raises(UsageError, match="over the limit of 33,554,432 bytes"),
    ):
        read_workload(f"/dev/fd/{writer.stdout.fileno()}")


WORKLOADS = {
    "lines": (HEADER + "\n" * 2**20, "is over the limit of 1,048,576 lines"),
    "wide row": (HEADER + "," * 10**6, "line 2: this row is over the limit"),
    "wide row of many lines": (HEADER + ('"\n"' + "," * 10**5) * 11, "line 2: this row is over"),
    "titles": (("x" * 10**5 + "\n") * 11 + HEADER, "line 1: found no header"),
    "short titles": ("x\n" * 10**4 + HEADER, "line 1: found no header"),
    "long cell": (HEADER + "1,2,3," + "x" * 2**18, "line 2: field larger than field limit"),
    "digits": (HEADER + "1,2,3," + "9" * 5000, r"line 2: head_dim '9{99}\.\.\.9{99}' is not a"),
    "long name": (HEADER[:-1] + "," + "x" * 10**5, r"line 1: unknown column 'x{99}\.\.\."),
}


@pytest.mark.parametrize("name", WORKLOADS)
def test_a_workload_past_a_limit_is_refused(tmp_path, name):
    text, message = WORKLOADS[name]
    (tmp_path / "w.csv").write_text(text)
    with pytest.raises(UsageError, match=f"^w.csv {message}"):
        read_workload(tmp_path / "w.csv")


def test_repeats_do_not_count_as_shapes(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "SHAPES", dataclasses.replace(limits.SHAPES, most=2))
    (path := tmp_path / "w.csv").write_text(HEADER + "1,1,1,8\n1,1,2,8\n" * 3)
    assert [row.weight for row in read_workload(path)] == [3, 3]
    path.write_text(path.read_text() + "1,1,3,8\n")
    with pytest.raises(UsageError, match=r"w\.csv is over the limit of 2 different shapes"):
        read_workload(path)


NESTING, DEPTH = "32 levels of nesting", "200 levels of nesting"
SPACES = {
    "lists": (toml("a = " + "[" * 2000 + "]" * 2000), NESTING),
    "fewer lists": (toml("a = " + "[" * 40 + "]" * 40), NESTING),
    "inline tables": (toml("a = " + "{a=" * 2000 + "1" + "}" * 2000), NESTING),
    "dotted key": (toml("a" + ".a" * 10**5 + " = 1"), NESTING),
    "quoted key": (toml("a" + r""" . "\"" . '='""" * 10**4 + " = 1"), NESTING),
    "dotted table": (toml(tail="[" + "a." * 10**5 + "a]"), NESTING),
    "decimal": (toml(f"a = [{'9' * 5000}]"), "100 digits"),
    "hexadecimal": (toml(f"a = [0x{'f' * 5000}]"), "100 digits"),
    "timeout": (toml(timeout=10**400), "100 digits"),
    "string": (toml(f"a = ['{'x' * 100_001}']"), "100,000 characters"),
    "parameters": (toml(ONE + fixed(1000)), "1,000 parameters"),
    "values": (toml(f"a = [{'1,' * 100_001}]"), "100,000 values"),
    "constraints": (toml(rules=["a"] * 1001), "1,000 entries"),
    "starts": (toml(tail="[[start]]\n" * 1001), "1,000 entries"),
    "combinations": (toml(ONE + fixed(999).replace("[1]", "[1, 2]")), "1,000,000 configs"),
    "wide configs": (toml(MILLION + fixed(48)), "50,000,000 values"),
    "work": (toml(MILLION, ["a + b + c > -1"] * 30), "200,000,000 steps"),
    "work of starts": (toml(MILLION, ["a + b + c < 0"], "[[start]]\n" * 99), "200,000,000 steps"),
    "long sum": (toml(rules=["a" + "+a" * 300]), DEPTH),
    "longer sum": (toml(rules=["a" + "+a" * 40_000]), DEPTH),
    "signs": (toml(rules=["-" * 40_000 + "a"]), DEPTH),
    "constant": (toml(rules=[f"a < 0x{'f' * 5000}"]), "1,500 digits"),
    "product": (toml(rules=["*".join(["9**64"] * 99)]), "1,500 digits"),
    "repetition": (toml(rules=["[[a] * 999] * 999"]), "1,000 items"),
    "command": (toml(f"a = ['{'x' * 10**4}']", run=["echo", "{a}" * 999]), "2,000,000 characters"),
    "pattern": (toml(metric="(.)" * 1000), "2,000 characters"),
}


@pytest.mark.parametrize("name", SPACES)
def test_a_space_past_a_limit_is_refused_in_a_short_message(tmp_path, name):
    text, limit = SPACES[name]
    with pytest.raises(UsageError, match=f"^s.toml: .{{1,400}} is over the limit of {limit}; "):
        spec(tmp_path, text)


@pytest.mark.parametrize(
    "metric", ["(" * 999 + ")" * 999, "(a{99999999999})", "(?a)(?u)(.)"], ids=len
)
def test_a_pattern_that_breaks_the_compiler_is_refused(tmp_path, metric):
    with pytest.raises(UsageError, match="is not a regular expression"):
        spec(tmp_path, toml(metric=metric))


def test_a_space_at_the_limits_is_listed(tmp_path):
    rules = [f"p{i} == 1" for i in range(999)] + ["a > 1"]
    (config,) = spec(tmp_path, toml(ONE + fixed(999), rules)).configs
    assert config == {"a": 2} | {f"p{i}": 1 for i in range(999)}


def test_a_huge_space_is_judged_by_what_its_constraints_leave(tmp_path):
    """The parameters that prune stand last, behind 1e12 combinations that do not."""
    names = "uvwxyzabc"
    parameters = "\n".join(f"{name} = {list(range(100))}" for name in names)
    rules = ["a < 5", "b == 2 * a", "c % 50 == b", *(f"{n} == c" for n in "uvwxyz")]
    configs = spec(tmp_path, toml(parameters, rules)).configs
    expected = [(*[c] * 6, a, 2 * a, c) for a in range(5) for c in (2 * a, 2 * a + 50)]
    assert [tuple(config.values()) for config in configs] == expected
    assert "".join(configs[0]) == names


@pytest.mark.parametrize(
    ("limit", "rule", "message"),
    [
        ("CONFIGS", "a + b + c > 0", "what the constraints leave is over the limit of 999 configs"),
        ("PRUNING_STEPS", "a + b + c + d < 0", "finding the configs .* limit of 999 steps"),
    ],
)
def test_listing_a_huge_space_stops_at_a_limit(tmp_path, monkeypatch, limit, rule, message):
    monkeypatch.setattr(limits, limit, dataclasses.replace(getattr(limits, limit), most=999))
    with pytest.raises(UsageError, match=f"^s.toml: {message}"):
        spec(tmp_path, toml(f"{MILLION}\nd = [1, 2]", [rule]))


def test_steps_are_the_work_of_a_space_that_prunes_nothing():
    parameters = f"a = {list(range(1, 71))}\nb = {list(range(70))}\nc = [1, 2]"
    space = parse_space(toml(parameters, ["a > 0", "a + b + c", "c"]), Path("s.toml"))
    assert sum(1 for _ in space.configs({})) == 9800
    counts = [(rule.terms, rule._remembered.cache_info()) for rule in space.constraints]
    assert space.steps() == sum(n.hits + (1 + terms) * n.misses for terms, n in counts)


def test_the_search_for_a_stand_in_asks_few_questions():
    served, asked = Problem(1, 2, 64, 8), []

    def is_served(problem):
        asked.append(problem)
        return problem == served

    assert stand_in(Problem(3, 8, 77, 8, 2, 333, causal=True), served, is_served) == served
    assert len(asked) < 1000


def test_a_kernel_past_a_limit_is_refused(tmp_path):
    def read(parameters, tail):
        kernel = f"[kernel]\nsource = 'a.cpp'\nentry = 'a'\n{tail}"
        (tmp_path / "s.toml").write_text(f"[parameters]\n{parameters}\n{kernel}")
        read_kernel(tmp_path / "s.toml")

    (source := tmp_path / "a.cpp").touch()
    with pytest.raises(UsageError, match="serves is over the limit"):
        read(ONE, f"serves = {['causal'] * 1001}")
    with pytest.raises(UsageError, match="200,000,000 steps"):
        read(MILLION, f"threads = '{'+'.join('abc' * 40)}'")
    with source.open("wb") as file:
        file.truncate(2 * 10**9)
    with pytest.raises(UsageError, match=r"source 'a\.cpp' is over the limit"):
        read(ONE, "")


def test_a_kernel_gives_the_runtime_no_control_character(tmp_path):
    (tmp_path / "a.cpp").touch()
    kernel = "[kernel]\nsource = 'a.cpp'\nentry = 'a'\nname = 'a'\ngrid = 1\nblock = 1\n"
    path = tmp_path / "\x1b.toml"
    path.write_text(f'[parameters]\n{ONE}\n{kernel}serves = "causal # \\u001b"')
    assert read_kernel(path).refusal(Problem(1, 1, 1, 8), H100) == r"it serves only causal # \x1b"
    for text in ("=", "\0", f"[parameters]\n{ONE}"):
        path.write_text(text)
        with pytest.raises(UsageError, match=r"\\x1b\.toml"):
            read_kernel(path)


def test_a_pattern_has_a_deadline(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MATCH_SECONDS", 0.1)
    metric = spec(tmp_path, toml(metric=r"^((?:\d+,?)+) nps")).metric
    assert [match[1] for match in metric.finditer("1 nps é\n2,000 nps\n")] == ["1", "2,000"]
    assert metric.search("nps") is None
    for match in (metric.search, metric.finditer):
        with pytest.raises(Rejected, match=r"took over 0\.1 s"):
            match("1" * 99)


def test_many_constraints_share_the_memory_for_results():
    space = parse_space(toml(f"a = {list(range(150))}", ["a + 1"] * 1000), Path("s.toml"))
    assert sum(1 for _ in space.configs({})) == 150
    assert sum(rule._remembered.cache_info().currsize for rule in space.constraints) <= 2**17


def test_naming_the_guilty_constraints_costs_little_more_than_one_listing(monkeypatch):
    monkeypatch.setattr(limits, "STEPS", dataclasses.replace(limits.STEPS, most=10**4))
    rules = ["a >= 0"] * 99 + ["a < 0"]
    space = parse_space(toml(f"a = {list(range(100))}", rules), Path("s.toml"))
    assert "'a < 0'" in target.contradiction(space, {})
    calls = sum(sum(rule._remembered.cache_info()[:2]) for rule in space.constraints)
    assert calls < 3 * 100 * 100
