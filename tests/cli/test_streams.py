"""No control character from a file reaches the terminal."""

import contextlib
import json
import os
import pty
import re
import subprocess
import sys
import warnings

import click
import pytest
from click.testing import CliRunner

from tuner.cli.group import LazyGroup
from tuner.cli.main import main
from tuner.cli.output import console, print_json, print_table
from tuner.core.errors import UsageError

HOSTILE = "[bold]\x1b]0;title\x07\r\x7f\x9b\u202e"
SPELT = r"[bold]\x1b]0;title\x07\r\x7f\x9b\u202e"


def fail(error):
    raise error


WAYS = {
    "echo": click.echo,
    "print": lambda text: print(text, file=sys.stderr),
    "lines": lambda text: sys.stdout.writelines([text]),
    "warning": lambda text: warnings.warn(text, stacklevel=1),
    "error": lambda text: fail(UsageError(text)),
    "system's error": lambda text: fail(OSError(text)),
    "click's error": lambda text: fail(click.UsageError(text)),
    "console": lambda text: console().print(text),
    "cell": lambda text: print_table(["name"], [[text]], ["name"]),
    "heading": lambda text: print_table([text], [["cell"]], []),
}


def output_of(action):
    group = LazyGroup("tune", modules=[], invoke_without_command=True, callback=action)
    return CliRunner().invoke(group, [], catch_exceptions=False, color=True).output


@pytest.mark.parametrize("way", WAYS)
def test_every_way_to_print_spells_them_out(way):
    output = output_of(lambda: WAYS[way](f"é{HOSTILE}\udc80"))
    assert f"é{SPELT}\\udc80" in output
    assert output.replace("\n", "").isprintable()


def test_json_keeps_them_as_its_own_escapes():
    value = {HOSTILE: "\udc80\n😀"}
    output = output_of(lambda: print_json(value))
    assert json.loads(output) == value
    assert output.isascii()


def test_a_file_name_in_an_error(tmp_path):
    (path := tmp_path / f"{HOSTILE}.json").write_text("{")
    result = CliRunner().invoke(main, ["show", str(path)], color=True)
    assert result.exit_code == 2
    assert f"{SPELT}.json is damaged" in result.stderr


def test_a_program_is_tuned_on_a_terminal_in_an_ascii_locale(tmp_path):
    script = r"""[ $0 = 1 ] && echo n 1 || { printf 'bad\033]0;title\007\n'; exit 1; }"""
    (space := tmp_path / f"é{HOSTILE}.toml").write_text(
        "[parameters]\nx = [1, 2]\n"
        f"unused = {json.dumps(['é' + HOSTILE])}\n"
        f"[command]\nrun = {json.dumps(['sh', '-c', script, '{x}', HOSTILE[:-2]])}\n"
        "metric = 'n (1)'\ngoal = 'max'"
    )
    locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    screen, terminal = pty.openpty()
    with subprocess.Popen(
        [sys.executable, "-m", "tuner", "--quick", "--space", space],
        env=os.environ | locale | {"TERM": "xterm", "COLUMNS": "200", "TTY_INTERACTIVE": "1"},
        stdout=terminal,
        stderr=terminal,
    ) as tuning:
        os.close(terminal)
        shown = b""
        with contextlib.suppress(OSError):  # how a terminal says that it has been closed
            while chunk := os.read(screen, 4096):
                shown += chunk
    os.close(screen)
    assert tuning.returncode == 0, shown
    assert b"\x1b[?25l" in shown  # the live line hides the cursor
    text = re.sub(r"\x1b\[(\?25[hl]|2K|1A|[\d;]*m)|[\r\n]", "", shown.decode("ascii"))
    assert text.isprintable()
    assert r"bad\x1b]0;title\x07" in text
    assert rf"unused=\xe9{SPELT}" in text
    assert "--json has the exact commands" in text
