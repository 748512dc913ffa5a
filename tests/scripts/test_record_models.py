import runpy
from pathlib import Path

from tuner.core.workload import read_workload

SCRIPT = Path(__file__).parents[2] / "scripts" / "record_models.py"


def test_the_shipped_workload_has_every_kind_and_what_the_script_records():
    script, shipped = runpy.run_path(str(SCRIPT)), read_workload("models")
    kinds = {kind.__name__.replace("_", " ") for kind in script["KINDS"]}
    assert {row.group for row in shipped} == kinds
    # The others depend on how the libraries spell their masks in this release.
    for name in ("prompts", "video diffusion", "chess"):
        rows = script["recorded"](script[name.replace(" ", "_")])
        assert rows == [row for row in shipped if row.group == name]
