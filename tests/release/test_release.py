"""Holds this commit to what each release wrote and offered. It may add, and may not take away."""

import re

import pytest

from tests.release import interface, product
from tests.release.uses import RELEASES, Uses, read_json, read_lines

pytestmark = pytest.mark.slow

each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)


@pytest.fixture(scope="module")
def uses(tmp_path_factory):
    return {release: Uses(release, tmp_path_factory.mktemp("release")) for release in RELEASES}


@pytest.fixture
def use(uses, release):
    return uses[release]


def expected(release, name):
    path = release / "expected" / name
    return read_json(path) if path.suffix == ".json" else path.read_text("utf-8")


def each_in(file):
    """A case for each name in this file of each release."""
    cases = [
        pytest.param(release, name, then, id=f"{release.name}-{name}")
        for release in RELEASES
        for name, then in expected(release, file).items()
    ]
    assert cases
    return pytest.mark.parametrize(("release", "name", "then"), cases)


def known(now, then):
    """`now` without the fields that were added since `then`, so that the two can be compared."""
    if isinstance(now, dict) and isinstance(then, dict):
        return {name: known(now[name], then[name]) for name in then if name in now}
    if isinstance(now, list) and isinstance(then, list) and len(now) == len(then):
        return list(map(known, now, then))
    return now


# Names, flags and fields


@each_in("functions.json")
def test_a_function_keeps_its_arguments(release, name, then):
    def positional(arguments):
        return [argument for argument in arguments if argument["kind"] != "KEYWORD_ONLY"]

    now, names = interface.functions()[name], [argument["name"] for argument in then]
    assert [argument for argument in now if argument["name"] in names] == then
    assert positional(now)[: len(positional(then))] == positional(then)
    added = [a for a in now if a["name"] not in names and not a["kind"].startswith("VAR_")]
    assert [argument for argument in added if argument["default"] is None] == []


@each_release
def test_the_installed_programs_are_one_command_under_the_same_names(release):
    programs = product.programs()
    assert len({programs[name] for name in expected(release, "programs.json")}) == 1


@each_in("commands.json")
def test_a_command_keeps_its_flags_and_arguments(release, name, then):
    def parameters(command):
        return dict(enumerate(command["arguments"])) | command["flags"]

    now, then = parameters(interface.commands()[name]), parameters(then)
    assert then.keys() <= now.keys()
    for flag, old in then.items():
        new = now[flag]
        assert (new["values"], new["number"]) == (old["values"], old["number"]), flag
        assert new["repeatable"] or not old["repeatable"], flag
        assert old["required"] or not new["required"], flag
        assert bool(new["choices"]) == bool(old["choices"]), flag
        assert set(old["choices"]) <= set(new["choices"]), flag
    assert [flag for flag in now.keys() - then.keys() if now[flag]["required"]] == []


def assert_keeps_fields(value, then):
    """A field that the release only ever left null has no type to keep."""
    now = interface.fields(value)
    assert sorted(then.keys() - now.keys()) == []
    typed = {path: kinds for path, kinds in then.items() if kinds != ["NoneType"]}
    assert known(now, typed) == typed


@each_in("json-fields.json")
def test_a_command_keeps_its_json_fields(use, name, then):
    if name == "show":  # its file serves only the CPU that froze it; "show what serves" has this
        then = {path: kinds for path, kinds in then.items() if path != "devices[].own[]"}
    # This lists the shipped files too. The release's schema allows an entry with no baseline, but
    # it shipped none: PyTorch had a kernel for each of its shapes.
    if name == "show what serves":
        then = then | {"files[].entries[].baseline": ["NoneType", "dict"]}
    assert_keeps_fields(use.command(name).document, then)


@each_in("attributes.json")
def test_a_result_keeps_its_attributes(use, name, then):
    assert_keeps_fields(use.returned(name), then)


@each_in("statuses.json")
def test_a_command_keeps_its_exit_status(use, name, then):
    outcome = use.command(name)
    assert outcome.status == then, outcome.stderr


@each_release
def test_ctrl_c_keeps_its_exit_status(use):
    assert use.status_after_ctrl_c() == expected(use.release, "ctrl-c.json")


# Workloads


@each_in("workloads.json")
def test_a_workload_gives_the_same_rows(release, name, then):
    assert known(product.workload_rows(release / "workloads" / name), then) == then


@each_in("built-in-workloads.json")
def test_a_built_in_workload_has_the_same_rows(release, name, then):
    assert known(product.workload_rows(name), then) == then


@each_release
def test_the_default_workload_of_a_cpu_has_the_same_rows(release):
    then = expected(release, "default-cpu-workload.json")
    assert known(product.workload_rows("default", on_cpu=True), then) == then


@each_release
def test_record_writes_the_same_rows(use):
    then = expected(use.release, "workloads.json")["recorded.csv"]
    assert known(product.workload_rows(use.application().folder / "recorded.csv"), then) == then


# Lookup files


def lookup(path):
    found = read_json(path)
    return {"device": found["device"], "entries": found["entries"]}


@each_release
def test_lookup_files_open_whole_and_no_entry_is_skipped(use):
    then = [lookup(use.release / path) for path in ("h100.json", use.places["lookup"])]
    now = use.command("show").document["files"]
    assert known(now, then) == then
    states = {entry["standing"]["state"] for file in now for entry in file["entries"]}
    assert states <= {"current", "stale", "foreign"}


@each_release
def test_merge_keeps_every_entry_and_its_run(use):
    sources = [use.release / use.places["lookup"], *use.release.glob("interrupted/*.json")]
    then = [entry for path in sources for entry in lookup(path)["entries"]]
    merged = use.command("merge").folder / "merged"
    now = lookup(merged / "all.json")["entries"]
    assert len(now) == len(then)
    for entry in then:
        assert any(known(other, entry) == entry for other in now), entry
        assert read_lines(merged / "runs" / entry["run"] / "finals.jsonl")


@each_release
def test_the_runs_still_bear_out_their_entries(use):
    """The one fault is that a user's kernel may not be shipped."""
    (file,) = use.command("show --check with a user's kernel").document["files"]
    (fault,) = file["faults"]
    assert "by_rows" in fault["message"]


@each_release
def test_an_application_is_served_by_the_same_entries_and_the_users_kernel(use):
    then = expected(use.release, "application.json")
    assert known(use.application().document, then) == then


# Runs


def figures(text):
    return re.findall(r"[-+]?\d+(?:[.,]\d+)*(?:e[-+]\d+)?", text)


def is_subsequence(few, many):
    rest = iter(many)
    return all(item in rest for item in few)


@each_release
@pytest.mark.parametrize("run", ["cpu", "by_rows", "engine", "interrupted"])
def test_a_report_is_rebuilt_with_the_same_figures(use, run):
    """Its sentences may be reworded, and its tables may gain rows and columns."""
    now = use.report(run)
    rows = [figures(line) for line in now.splitlines() if line.startswith("|")]
    for line in expected(use.release, f"report-{run}.md").splitlines():
        if line.startswith("|"):
            assert any(is_subsequence(figures(line), row) for row in rows), line
        else:
            assert {figure for figure in figures(line) if "." in figure} <= set(figures(now)), line


def claimed(claims):
    return [(claim["claimed"]["kernel"], claim["claimed"]["value"]) for claim in claims]


@each_release
def test_reproduce_checks_and_times_the_winners_of_a_kernel_run(use):
    finals = read_lines(use.release / use.places["cpu"] / "finals.jsonl")
    then = [
        (final["contenders"][position]["kernel"], final["contenders"][position]["time_us"])
        for final in finals
        for position in dict.fromkeys((final["winner"], final["own"]))
    ]
    claims = use.command("reproduce").document["claims"]
    assert claimed(claims) == then
    assert {claim["verdict"] for claim in claims} <= {"holds", "better", "slower"}


@each_release
def test_reproduce_lists_the_claims_of_another_device(use):
    entries = lookup(use.release / "h100.json")["entries"]
    choices = [choice for entry in entries for choice in (entry, entry.get("own")) if choice]
    claims = use.command("reproduce on another device").document["claims"]
    assert claimed(claims) == [(choice["kernel"], choice["time_us"]) for choice in choices]
    assert {claim["verdict"] for claim in claims} == {"not comparable"}


def programs_winner(use):
    (final,) = read_lines(use.release / use.places["engine"] / "finals.jsonl")
    winner = final["contenders"][final["winner"]]
    return winner["config"], winner["metric"]


@each_release
def test_reproduce_confirms_a_program_run(use):
    (claim,) = use.command("reproduce a program").document["claims"]
    assert (claim["measured"]["config"], claim["measured"]["value"]) == programs_winner(use)
    assert claim["verdict"] == "holds"


@each_release
def test_an_interrupted_run_goes_on_and_loses_nothing(use):
    old, result = use.release / use.places["interrupted"], use.resumed()
    assert result.run.name == old.name
    assert (len(read_lines(old / "finals.jsonl")), len(result.winners)) == (1, 2)
    for name in ("trials.jsonl", "finals.jsonl"):
        assert (result.run / name).read_bytes().startswith((old / name).read_bytes())
    trials = read_lines(result.run / "trials.jsonl")
    assert len({(trial["problem"], str(trial["config"])) for trial in trials}) == len(trials)

    ((then,),) = (lookup(path)["entries"] for path in use.release.glob("interrupted/*.json"))
    del then["source_hash"], then["compiler"]  # the resumed copy has this machine's
    now = lookup(result.lookup)["entries"]
    assert len(now) == 2
    assert then in [known(entry, then) for entry in now]


@each_release
def test_a_program_run_goes_on_and_repeats_no_trial(use):
    old, result = use.release / use.places["engine"], use.resumed_program()
    assert result.run.name == old.name
    assert read_lines(result.run / "trials.jsonl") == read_lines(old / "trials.jsonl")
    assert (result.winners[0].config, result.winners[0].metric) == programs_winner(use)


# Users' spaces and C++


@each_release
def test_a_programs_space_is_tuned_to_the_same_end(use):
    def outcomes(run):
        trials = read_lines(run / "trials.jsonl")
        return sorted((*t["config"].values(), t["status"], t.get("metric")) for t in trials)

    (winner,) = use.command("tune a program").document["winners"]
    assert (winner["config"], winner["metric"]) == programs_winner(use)
    assert outcomes(use.new_run("tune a program")) == outcomes(use.release / use.places["engine"])


@each_release
def test_a_users_kernel_passes_the_check_from_the_same_start(use):
    def trials(run):
        return [t for t in read_lines(run / "trials.jsonl") if t["kernel"] == "by_rows"]

    now, then = trials(use.new_run("tune")), trials(use.release / use.places["by_rows"])
    assert {trial["status"] for trial in now} == {"ok"}
    assert now[0]["config"] == then[0]["config"]


@each_release
def test_the_argument_struct_only_grows_at_its_end(use):
    now, then = use.argument_struct(), expected(use.release, "arguments.json")
    assert now.pop("bytes") >= then.pop("bytes")
    assert now == then


@each_release
def test_a_program_on_the_exported_header_prints_the_same(use):
    assert use.header_program() == expected(use.release, "select.txt")


@each_release
def test_a_program_on_the_exported_source_prints_the_same(use):
    assert use.source_program() == expected(use.release, "launch.txt")
