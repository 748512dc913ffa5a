"""What all commands share: loading on demand, and one message and exit status for each failure."""

import importlib
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import click

from tuner.cli.output import warn
from tuner.cli.streams import escaping
from tuner.core.errors import TunerError, UsageError

_INTERRUPTED = 128 + 2  # what shells report for SIGINT


class HandOver(Exception):
    """Ends a command and runs a user's program, with Python's own streams, warnings and errors."""

    def __init__(self, program: Callable[[], None]) -> None:
        self.program = program


class LazyGroup(click.Group):
    """A group whose subcommand NAME is the `command` of the module tuner.cli.NAME."""

    def __init__(self, *arguments: Any, modules: Sequence[str], **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._modules = modules

    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(self._modules)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self._modules:
            return None
        return importlib.import_module(f"tuner.cli.{cmd_name}").command

    def main(self, *arguments: Any, **options: Any) -> Any:
        try:
            with escaping():
                return super().main(*arguments, **options)
        except HandOver as handed:
            program = handed.program
        return program()  # outside the handler, or its tracebacks would begin with ours

    def invoke(self, ctx: click.Context) -> Any:
        try:
            with warnings.catch_warnings():
                warnings.showwarning = lambda message, *_, **__: warn(message)
                return super().invoke(ctx)
        except KeyboardInterrupt as interrupt:
            click.echo(f"\nInterrupted. {interrupt}".rstrip(), err=True)
            ctx.exit(_INTERRUPTED)
        except BrokenPipeError:
            raise  # the reader has left, and click ends quietly
        except MemoryError:
            click.echo("Error: out of memory; free some, or give a smaller job", err=True)
            ctx.exit(1)
        except (TunerError, OSError) as error:
            click.echo(f"Error: {error}", err=True)
            ctx.exit(2 if isinstance(error, UsageError) else 1)
