"""Makes .venv and installs the project there, reusing a PyTorch that is already installed.

It needs only the standard library, and does nothing if nothing has changed since it last ran.
"""

import argparse
import contextlib
import fcntl
import hashlib
import importlib.metadata
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
VENV = ROOT / ".venv"
PYTHON = VENV / "bin" / "python"

OLDEST_TORCH = (2, 10)
TESTED_TORCH = "torch==2.13.0"  # installed where there is none
# For tests, if PyTorch brings none. The last has headers such as cuda_fp16.h.
NVRTC = ("cuda-bindings==13.*", "nvidia-cuda-nvrtc==13.0.*", "nvidia-cuda-runtime==13.0.*")
_BUILD_INPUTS = ("pyproject.toml", "setup.py", "tuner/backends/*.cpp", "tuner/backends/*.h")


def set_up(extras: list[str], ignore_gpu: bool) -> None:
    stamps = [VENV / f"installed-{name}" for name in ("project", *extras)]
    fingerprint = _fingerprint()
    fresh = all(stamp.exists() and stamp.read_text() == fingerprint for stamp in stamps)
    if fresh and _finds("torch", "tuner.backends.launcher"):
        return
    create_environment()
    has_torch = _finds("torch")
    if not (has_torch or ignore_gpu):
        _require_default_build()
    _require_build_tools()
    print(f"Installing into {VENV}; later runs skip this.", flush=True)
    # Without isolation the build uses the tools that are there, so it can work with no network.
    builders = tomllib.loads((ROOT / "pyproject.toml").read_text())["build-system"]["requires"]
    _install(*builders, *([] if has_torch else [TESTED_TORCH]))
    _install("--no-build-isolation", "--editable", f".[{','.join(extras)}]" if extras else ".")
    if "test" in extras and not _succeeds("from tuner.backends import nvrtc; nvrtc.version()"):
        _install(*NVRTC)
    for stamp in stamps:
        stamp.write_text(fingerprint)


def create_environment() -> None:
    """A .venv that works is kept, whoever made it, and only given what it lacks."""
    if not PYTHON.exists():
        venv.create(VENV, clear=True, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": VENV}))
    if packages.is_dir() and not _finds("torch"):  # the folder's name holds Python's version
        # --system-site-packages would miss a PyTorch that lies in another virtual environment.
        (packages / "parent-environment.pth").write_text("\n".join(_folders_to_borrow()))
    if not (_finds("pip") or _succeeds("import ensurepip; ensurepip.bootstrap(default_pip=True)")):
        sys.exit("Error: this Python cannot install pip; try `apt install python3-venv`")


def _folders_to_borrow() -> list[str]:
    """This Python's package folders, if they hold a PyTorch that is new enough."""
    try:
        torch = importlib.metadata.distribution("torch")
    except importlib.metadata.PackageNotFoundError:
        return []
    if tuple(map(int, re.findall(r"\d+", torch.version)[:2])) < OLDEST_TORCH:
        return []
    print(f"Reusing PyTorch {torch.version} from {torch.locate_file('')}.", flush=True)
    folders = [path for path in sys.path if path.endswith(("site-packages", "dist-packages"))]
    return list(dict.fromkeys([*folders, str(torch.locate_file(""))]))


def _require_default_build() -> None:
    """Stops before gigabytes of the wrong PyTorch arrive. `tune` judges one that is installed."""
    sys.path.insert(0, str(ROOT))
    from tuner.host.faults import default_build_fault
    from tuner.host.machine import find_hardware

    if fault := default_build_fault(find_hardware(), str(PYTHON)):
        sys.exit(f"Error: {fault}\nThen run this command again.")


def _require_build_tools() -> None:
    if not shutil.which((os.environ.get("CXX") or "c++").split()[0]):
        sys.exit("Error: the launcher needs a C++ compiler; try `apt install g++`")
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        sys.exit("Error: the launcher needs Python's headers; try `apt install python3-dev`")


def _fingerprint() -> str:
    files = sorted(path for pattern in _BUILD_INPUTS for path in ROOT.glob(pattern))
    return hashlib.sha256(b"\0".join([bytes(ROOT), *map(Path.read_bytes, files)])).hexdigest()


def _finds(*modules: str) -> bool:
    return _succeeds(f"import importlib.util as u; exit(not all(map(u.find_spec, {modules})))")


def _succeeds(code: str) -> bool:
    if not PYTHON.exists():
        return False
    done = subprocess.run([PYTHON, "-c", code], cwd=ROOT, capture_output=True, check=False)
    return done.returncode == 0


def _install(*arguments: str) -> None:
    print(f"  pip install {shlex.join(arguments)}", flush=True)
    command = [PYTHON, "-m", "pip", "install", "-qq", "--disable-pip-version-check"]
    if subprocess.call([*command, *arguments], cwd=ROOT):
        sys.exit("Error: that install failed; mend what pip reports, and run this command again")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("extras", nargs="*", help="optional dependencies, such as test")
    parser.add_argument("--ignore-gpu", action="store_true", help="take the default PyTorch")
    arguments = parser.parse_args()
    if sys.platform != "linux":
        sys.exit(f"Error: attention-tuner runs on Linux (WSL2 included), not on {sys.platform}")
    try:
        with Path(__file__).open() as lock:  # two commands started together install once
            with contextlib.suppress(OSError):  # NFS locks only files that are open for writing
                fcntl.flock(lock, fcntl.LOCK_EX)
            set_up(arguments.extras, arguments.ignore_gpu)
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
