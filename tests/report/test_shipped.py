import shutil

import pandas as pd
import pytest
from click.testing import CliRunner

from tuner.cli.main import main
from tuner.core.paths import shipped

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("storage", ["python", "pyarrow"])
@pytest.mark.parametrize("run", sorted(shipped("results").glob("runs/*")), ids=lambda run: run.name)
def test_a_shipped_report_is_rebuilt_byte_for_byte_however_pandas_stores_text(
    run, storage, tmp_path
):
    copy = shutil.copytree(
        run, tmp_path / run.name, ignore=shutil.ignore_patterns("report.*", "*.csv")
    )
    with pd.option_context("mode.string_storage", storage):
        assert CliRunner().invoke(main, ["report", str(copy)]).exit_code == 0
    assert (copy / "report.md").read_bytes() == (run / "report.md").read_bytes()
    rows = pd.read_csv(copy / "trials.csv")
    assert len(rows) == len((run / "trials.jsonl").read_text().splitlines())
