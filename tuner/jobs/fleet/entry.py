"""Starts a run on a fleet. It can be imported without Ray, so as to report that Ray is missing."""

import contextlib
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING

from tuner.core.errors import TunerError, UsageError
from tuner.families.family import Family
from tuner.jobs.fleet.cluster import connected, require_ray
from tuner.jobs.tune.campaign import Campaign
from tuner.jobs.tune.progress import Progress
from tuner.jobs.tune.request import Request

if TYPE_CHECKING:
    from tuner.jobs.fleet.driver import RowsFor


def tune_fleet(
    request: Request, families: Mapping[str, Family], progress: Progress, rows_for: "RowsFor"
) -> list[Campaign]:
    """One finished campaign for each model of device."""
    assert request.ray
    if request.device not in (None, "cpu", "cuda"):
        raise UsageError(f"--ray uses every card, so --device is cpu or cuda, not {request.device}")
    require_ray()
    # Ray reports a lost node on standard output, where `--json` allows only its document.
    with contextlib.redirect_stdout(sys.stderr), connected(request.ray):
        from ray.exceptions import RayError

        from tuner.jobs.fleet.driver import FleetDriver
        from tuner.jobs.fleet.pools import cause

        try:
            return FleetDriver(request, families, progress).run(rows_for)
        except RayError as error:
            raise TunerError(
                f"the Ray cluster failed ({cause(error)}). To go on:\n  {request.command} --resume"
            ) from None
