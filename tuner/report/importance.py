"""How much of the spread among the search's trials each parameter accounts for."""

import numpy as np
import pandas as pd

from tuner.report.subjects import Tuned

_LEAST_TRIALS = 4
_RIDGE = 0.5  # in trials: a value that was seen once has its effect shrunk by a third


def importance(tuned: list[Tuned]) -> pd.Series:
    """Shares that add up to 1, the largest first. Each shape counts the same."""
    shares = [found for subject in tuned if (found := _shares(subject))]
    return pd.DataFrame(shares, dtype=float).fillna(0).mean().sort_values(ascending=False)


def _shares(subject: Tuned) -> dict[str, float]:
    """Fits one effect to each value, all at once, since a search varies parameters together."""
    passed = [trial for trial in subject.trials if trial.status == "ok"]
    trials = [trial for trial in passed if subject.own and trial.kernel == subject.own.kernel]
    values = np.array([trial.value for trial in trials])
    if len(trials) < _LEAST_TRIALS or values.min() == values.max():
        return {}
    target = np.log(values) if values.min() > 0 else values
    columns = {}
    for name in trials[0].config:
        labels = np.array([str(trial.config.get(name)) for trial in trials])
        indicators = labels[:, None] == np.unique(labels)
        if indicators.shape[1] > 1:
            columns[name] = indicators - indicators.mean(axis=0)
    if not columns:
        return {}
    design = np.hstack(list(columns.values()))
    normal = design.T @ design + _RIDGE * np.eye(design.shape[1])
    weights = np.linalg.solve(normal, design.T @ (target - target.mean()))
    effects = np.split(weights, np.cumsum([block.shape[1] for block in columns.values()])[:-1])
    spreads = {n: float(np.var(columns[n] @ e)) for n, e in zip(columns, effects, strict=True)}
    total = sum(spreads.values())
    return {name: spread / total for name, spread in spreads.items()} if total else {}
