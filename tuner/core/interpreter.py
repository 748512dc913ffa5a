"""How to start another Python like this one, also where this one is embedded in a server."""

import shutil
import sys
from pathlib import Path

from tuner.core.errors import TunerError


def python_command(*flags: str) -> list[str]:
    """The first words of a command. That Python ignores PYTHONPATH, PYTHONHOME and their like."""
    # Paths travel as text, so both ends must turn them into the same bytes. What ASCII cannot
    # decode becomes an escape, which UTF-8 turns back into the same byte.
    utf8 = sys.getfilesystemencoding() in ("utf-8", "ascii")
    words = [_executable(), "-E", "-P", "-X", f"utf8={utf8:d}", *flags]
    if sys.flags.no_user_site:
        words.append("-s")
    if sys.dont_write_bytecode:
        words.append("-B")
    if sys.pycache_prefix:
        words += ["-X", f"pycache_prefix={sys.pycache_prefix}"]
    return words


def _executable() -> str:
    """In an embedded Python `sys.executable` is the server, another Python or None."""
    name = f"python{sys.version_info.major}.{sys.version_info.minor}{sys.abiflags}"
    places = [str(Path(prefix, "bin", name)) for prefix in (sys.exec_prefix, sys.base_exec_prefix)]
    if Path(sys.executable or "").name.startswith("python"):
        places.append(sys.executable)
    for place in (*places, name):
        if path := shutil.which(place):
            return path
    raise TunerError(
        f"kernels are compiled in a Python process of their own, and {name} is neither in "
        f"{Path(sys.exec_prefix, 'bin')} nor on PATH; install it there"
    )
