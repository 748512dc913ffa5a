"""`tune run`."""

import atexit
import contextlib
import functools
import os
import sys
import types
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import TYPE_CHECKING

import click

from tuner.cli.group import HandOver
from tuner.cli.options import setting
from tuner.cli.output import json_option, print_json
from tuner.core.errors import TunerError

if TYPE_CHECKING:
    from tuner.runtime.watching import Watch


@click.command("run", context_settings={"allow_interspersed_args": False})
@setting("--record", metavar="CSV", help="Also write the calls to this file, as a workload.")
@click.option("--flash-attn", is_flag=True, help="Make `import flash_attn` give tuner.flash_attn.")
@json_option
@click.argument("script", type=click.Path(exists=True, dir_okay=False))
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED, metavar="[ARGS]...")
def command(
    record: str | None, flash_attn: bool, as_json: bool, script: str, arguments: tuple[str, ...]
) -> None:
    """Run the Python script SCRIPT inside tuner.patch(), and show what served its attention.

    The table goes to standard error when the script has ended, and the exit status is the
    script's. With --json, what the script prints goes to standard error instead.
    """
    import tuner

    with contextlib.ExitStack() as blocks:
        if record is not None:
            blocks.enter_context(tuner.record(record))
        blocks.enter_context(tuner.patch())
        watch = blocks.enter_context(tuner.watch())
        # A script has ended only when its threads and its own exit handlers have.
        stdout = _divert_stdout() if as_json else None
        atexit.register(_finish, blocks.pop_all(), watch, stdout, os.getpid())
    raise HandOver(functools.partial(_run_as_main, script, arguments, flash_attn))


def _divert_stdout() -> int:
    """Sends it to standard error, that of child processes too. Returns the real one."""
    real = os.dup(1)
    os.dup2(2, 1)
    return real


def _run_as_main(script: str, arguments: tuple[str, ...], flash_attn: bool) -> None:
    sys.argv = [script, *arguments]
    sys.path[: 0 if sys.flags.safe_path else 1] = [str(Path(script).resolve().parent)]
    if flash_attn:  # only now does the path show a package of that name beside the script
        from tuner.flash_attn import install

        if not install():
            click.echo("flash_attn is installed, so --flash-attn changes nothing.", err=True)
    # `runpy` would take the module away at the script's last line, and its threads may yet pickle.
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    main.__file__ = path = str(Path(script).absolute())
    main.__loader__ = SourceFileLoader("__main__", path)
    try:
        exec(compile(Path(path).read_bytes(), path, "exec"), vars(main))
    except BaseException as error:  # Python is to show it from the script's own frame on
        show, frames = sys.excepthook, error.__traceback__ and error.__traceback__.tb_next
        sys.excepthook = lambda kind, value, _: show(kind, value.with_traceback(frames), frames)
        raise


def _finish(blocks: contextlib.ExitStack, watch: "Watch", stdout: int | None, owner: int) -> None:
    if os.getpid() != owner:  # the script has forked
        return
    with contextlib.suppress(OSError, ValueError, AttributeError):  # it is closed, or has no reader
        sys.stdout.flush()
    try:
        blocks.close()
    except (TunerError, OSError) as error:
        click.echo(f"Error: {error}", sys.__stderr__)
    if stdout is None:
        click.echo(watch, sys.__stderr__)
    else:
        with os.fdopen(stdout, "w") as stream, contextlib.redirect_stdout(stream):
            print_json({"rows": watch.rows, "commands": watch.commands})
