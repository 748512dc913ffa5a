"""The quick parts of the set-up. scripts/check-install and CI itself try whole installs."""

import shutil
import subprocess
import sys
import venv

import pytest
import torch

from tests.drivers import pascal_environment


@pytest.fixture
def checkout(tmp_path, pytestconfig):
    for name in ("scripts", "tuner"):
        ignore = shutil.ignore_patterns("__pycache__", "*.so")
        shutil.copytree(pytestconfig.rootpath / name, tmp_path / "check out" / name, ignore=ignore)
    return tmp_path / "check out"


def create_environment(checkout):
    code = "import environment; environment.create_environment()"
    subprocess.run([sys.executable, "-c", code], cwd=checkout / "scripts", check=True)


def test_it_stops_before_installing_a_pytorch_that_the_card_cannot_use(checkout, tmp_path):
    venv.create(tmp_path / "bare", symlinks=True)
    env = pascal_environment(tmp_path)
    env = env | {"PATH": f"{tmp_path / 'bare' / 'bin'}:{env['PATH']}", "PYTHONPATH": ""}
    command = [checkout / "scripts" / "tune", "--quick"]
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (1, "")
    assert "cannot use the GTX 1080 (sm_61)" in done.stderr
    assert f"'{checkout / '.venv/bin/python'}' -m pip install" in done.stderr
    assert "whl/cu126" in done.stderr


def test_it_borrows_pytorch_from_a_parent_virtual_environment(checkout):
    create_environment(checkout)
    find = "import importlib.util as u; print(u.find_spec('torch').origin)"
    found = subprocess.check_output([checkout / ".venv/bin/python", "-I", "-c", find], text=True)
    assert found.strip() == torch.__file__


def test_an_environment_that_the_user_made_is_kept(checkout):
    venv.create(checkout / ".venv", symlinks=True)
    (checkout / ".venv" / "mine").touch()
    create_environment(checkout)
    assert (checkout / ".venv" / "mine").exists()
    subprocess.run([checkout / ".venv/bin/python", "-I", "-c", "import pip"], check=True)
