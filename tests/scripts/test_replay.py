import itertools
import json

import pytest
from click.testing import CliRunner

from scripts.replay import main, read_sweeps
from tuner.core.config import Config
from tuner.store.records import Trial
from tuner.store.run import trials_csv


def replay(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)))


def test_it_scores_the_sampler_beside_random_search(tmp_path):
    lines = ["x,y,z,time_ms"]
    for x, y, z in itertools.product(range(10), repeat=3):
        time_ms = 1 + ((x - 3) ** 2 + (y - 6) ** 2 + (z - 2) ** 2) / 10
        lines.append(f"{x},{y},{z},{time_ms if x < 9 else ''}")
    (table := tmp_path / "table.csv").write_text("\n".join(lines))
    result = json.loads(replay(table, "--trials", 40, "--seeds", 3, "--json").stdout)
    assert 1 >= result["mean"] >= result["worst"] > 0.9 > result["random"]["worst"] > 0
    assert "random mean" in replay(table, "--trials", 1, "--seeds", 1).stdout


def test_a_run_is_replayed_by_problem_without_pytorch_or_wrong_times(tmp_path):
    def trial(problem, kernel, time_us, status="ok", **config):
        config = Config(config)
        return Trial(problem=problem, kernel=kernel, config=config, status=status, time_us=time_us)

    trials = (
        trial("a", "torch", 1.0, backend="flash"),
        trial("a", "mma", 4.0, tiles=16),
        trial("a", "mma", 0.1, "implausible", tiles=32),
        trial("a", "simt", 8.0, nthreads=64),
        trial("b", "mma", 3.0, tiles=16),
    )
    (table := tmp_path / "trials.csv").write_text(trials_csv(trials))
    first, second = read_sweeps(table)
    assert first.candidates[1:] == [
        Config(kernel="mma", tiles=32),
        Config(kernel="simt", nthreads=64),
    ]
    assert (first.costs, second.costs) == ([4, None, 8], [3])
    assert (first.score([1]), first.score([1, 2])) == (0, 0.5)
    assert json.loads(replay(table, "--json").stdout)["worst"] == 1


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "No columns"),
        ("x,ms\n1,2\n", "has no time_ms column"),
        ("x,time_ms\n1,2\n2,fast\n", "row 2: time_ms 'fast' is not above 0"),
        ("x,time_ms\n1,\n", "holds no config that was measured"),
    ],
)
def test_a_bad_table_gets_a_message(tmp_path, text, message):
    (tmp_path / "table.csv").write_text(text)
    result = replay(tmp_path / "table.csv")
    assert result.exit_code == 2
    assert message in result.stderr
