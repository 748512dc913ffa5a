"""An option that is given twice never loses a value in silence."""

import click
import pytest

from tests.jobs.lookups import tune
from tuner.cli.main import SUBCOMMANDS, main
from tuner.jobs.tune.request import Request


@pytest.mark.parametrize("command", [[], ["bench"]])
def test_every_workload_is_read(command):
    for names in (["lc1", "lc0"], ["lc0", "lc1"]):
        flags = [word for name in names for word in ("--workload", name)]
        assert "unknown workload 'lc1'" in tune(*command, *flags, status=2).stderr


def test_workloads_add_up_and_the_command_repeats_them():
    both = Request(workload=("lc0", "llm", "lc0"))
    assert both.rows() == [*Request(workload="lc0").rows(), *Request(workload="llm").rows()]
    assert both.command.endswith("--workload lc0 --workload llm")
    assert both.key not in (Request(workload="lc0").key, Request(workload="llm").key)


def test_the_last_of_a_setting_counts_with_a_warning():
    printed = tune("--trials", 5, "--trials", 0, status=2).stderr
    assert "only 0 counts" in printed and "above 0, not 0" in printed


@pytest.mark.parametrize("name", ["", *SUBCOMMANDS])
def test_no_option_is_left_to_drop_a_value(name):
    command = main.get_command(click.Context(main), name) or main
    options = [option for option in command.params if isinstance(option, click.Option)]
    assert [option.name for option in options if not (option.is_flag or option.multiple)] == []
