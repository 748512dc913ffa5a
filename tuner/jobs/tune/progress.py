"""What a run tells whoever is watching."""

import warnings
from pathlib import Path

from tuner.store.records import Contender, Final, Manifest, Trial


class Progress:
    """Shows nothing but warnings. The command line has a subclass that shows it all."""

    def run_started(self, manifest: Manifest, folder: Path, trials: int, budget_s: float) -> None:
        """`trials` are the most that are still to come, and `budget_s` may be infinite."""

    def problem_started(self, title: str, trials: int, earlier: tuple[Trial, ...]) -> None:
        """`trials` are the most that it will have, with the `earlier` ones."""

    def baseline_measured(self, baseline: Contender | None) -> None: ...

    def trial_ended(self, trial: Trial) -> None: ...

    def duration_expected(self, seconds: float) -> None:
        """What the rest of the run should take, where its trials alone do not tell."""

    def final_started(self) -> None: ...

    def problem_ended(self, final: Final) -> None: ...

    def note(self, text: str) -> None: ...

    def warn(self, text: str) -> None:
        warnings.warn(f"attention-tuner: {text}", RuntimeWarning, stacklevel=2)
