"""Release 0.1's own code, taken from the history, reads what this commit writes."""

import io
import json
import os
import shutil
import subprocess
import sys
import tarfile

import pytest

from tests.release import product
from tests.release.uses import HERE, SHAPE, read_json
from tuner.core.workload import parse_shape

pytestmark = pytest.mark.slow

COMMIT = "3d14ec2"
FOLDER = HERE / "0.1"


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    """Runs the release's command. Those that are used here need no launcher."""
    words = ["git", "-C", product.ROOT, "archive", COMMIT, "tuner", "kernels", "search_spaces"]
    if (done := subprocess.run(words, capture_output=True, check=False)).returncode:
        pytest.skip(f"this checkout's history lacks {COMMIT}")
    tree = tmp_path_factory.mktemp("0.1")
    with tarfile.open(fileobj=io.BytesIO(done.stdout)) as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        archive.extractall(tree)

    def command(*words):
        words = [sys.executable, "-m", "tuner", *map(str, words), "--json"]
        variables = os.environ | {"PYTHONPATH": str(tree)}
        return subprocess.run(
            words, cwd=tree, env=variables, capture_output=True, text=True, check=False
        )

    return command


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """The outcome of tuning a kernel with this commit."""
    words = f"--quick --device cpu --kernel cpu --shape {SHAPE} --trials 1 --json".split()
    done = product.command(*words, "--out", tmp_path_factory.mktemp("tuned"))
    assert done.exit_code == 0, done.output
    return json.loads(done.stdout)


def test_it_reads_and_updates_a_lookup_file_and_keeps_the_extended_entries(
    release, tuned, tmp_path
):
    plain = read_json(path := shutil.copy(tuned["lookup"], tmp_path / "ours.json"))
    (entry,) = plain["entries"]
    assert entry.get("own", entry)["binary_digest"]
    ragged = parse_shape("heads=2,head_dim=16,q_lens=1*3,kv_lens=9*3,page_size=4,kv_dtype=e4m3")
    later = [
        entry | {"problem": ragged.problem.stated()},
        entry | {"problem": entry["problem"] | {"batch": 9, "tree_depth": 4}},
    ]
    path.write_text(json.dumps(plain | {"extended_entries": later}))
    out = tmp_path / "out.json"
    assert product.command("merge", path, "--out", out).exit_code == 0

    theirs = entry | {"problem": entry["problem"] | {"batch": 5}}
    path.write_text(json.dumps(plain | {"entries": [theirs]}))
    done = release("merge", path, "--out", out)
    assert json.loads(done.stdout)["entries"] == 2, done.stderr
    assert read_json(out)["extended_entries"] == later
    assert entry in read_json(out)["entries"]


def test_it_refuses_a_run_that_it_would_misread_and_opens_any_other(release, tmp_path):
    old = next(FOLDER.glob("interrupted/runs/*"))
    product.write_run_again(old, same := tmp_path / "same")
    assert read_json(same / "manifest.json") == read_json(old / "manifest.json")
    assert release("report", same).returncode == 0

    product.write_run_again(old, retimed := tmp_path / "retimed", timing="behind_kernel")
    done = release("report", retimed)
    assert (done.returncode, "format 2; upgrade" in done.stderr) == (2, True)
    assert product.command("report", retimed).exit_code == 0
