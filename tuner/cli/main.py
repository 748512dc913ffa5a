"""The program behind `tune`, `attention-tuner` and `python -m tuner`."""

from typing import Any

import click
from click.core import ParameterSource

from tuner.cli.group import LazyGroup
from tuner.cli.tune import tune, tune_options
from tuner.core.errors import UsageError

# Each is a module of this package with a click `command`, which imports its job when it runs.
SUBCOMMANDS: list[str] = [
    "bench",
    "compile",
    "doctor",
    "export",
    "flags",
    "merge",
    "remove",
    "report",
    "reproduce",
    "run",
    "show",
]


@click.group(
    cls=LazyGroup,
    modules=SUBCOMMANDS,
    invoke_without_command=True,
    subcommand_metavar="[COMMAND]",
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@tune_options
@click.version_option(package_name="attention-tuner", prog_name="attention-tuner")
@click.pass_context
def main(context: click.Context, **flags: Any) -> None:
    """Find the fastest correct attention kernel for this machine.

    With no command it tunes, and writes a lookup file and a run folder.
    """
    if context.invoked_subcommand is None:
        tune(**flags)
    elif any(context.get_parameter_source(name) is ParameterSource.COMMANDLINE for name in flags):
        raise UsageError(f"the options of {context.invoked_subcommand} go after its name")
