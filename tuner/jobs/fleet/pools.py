"""Sorts a cluster's nodes into pools, one for each model of device."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from tuner.core.errors import TunerError
from tuner.jobs.fleet.cluster import Node, living_nodes
from tuner.jobs.fleet.family_files import FamilyFiles
from tuner.jobs.fleet.remote import Survey, survey
from tuner.jobs.tune.progress import Progress
from tuner.jobs.tune.request import Request


@dataclass(frozen=True)
class Pool:
    survey: Survey
    nodes: tuple[Node, ...]

    @property
    def on_cpu(self) -> bool:
        return self.survey.facts.device.vendor == "cpu"

    @property
    def cards(self) -> int:
        """With the CPU back end, a node is one card."""
        return sum(1 if self.on_cpu else node.gpus for node in self.nodes)

    @property
    def options(self) -> dict[str, Any]:
        """Those of a Ray task that has one of these cards to itself."""
        ids = ",".join(node.id for node in self.nodes)
        return _card(self.nodes, self.on_cpu) | {"label_selector": {"ray.io/node-id": f"in({ids})"}}


def find_pools(request: Request, family_files: FamilyFiles, progress: Progress) -> list[Pool]:
    """The largest first. A node that cannot tune is left out, with a warning."""
    nodes = living_nodes()
    on_cpu = request.device == "cpu" or not (request.device or any(node.gpus for node in nodes))
    if not (nodes := [node for node in nodes if (node.cores if on_cpu else node.gpus)]):
        raise TunerError(f"the Ray cluster has no {'CPU' if on_cpu else 'GPU'} to give to a task")
    progress.note(f"Asking {len(nodes)} node{'s' * (len(nodes) > 1)} for a free device")
    rows = request.rows(on_cpu) if request.is_default_workload else []
    asked = {
        node: ray.remote(survey)
        .options(
            scheduling_strategy=NodeAffinitySchedulingStrategy(node.id, soft=False),
            **_card([node], on_cpu),
        )
        .remote("cpu" if on_cpu else "cuda:0", family_files, rows)
        for node in nodes
    }
    models: dict[object, dict[Node, Survey]] = defaultdict(dict)
    for node, answer in asked.items():
        try:
            found: Survey = ray.get(answer)
            models[found.facts.device.identity][node] = found
        except RayError as error:
            progress.warn(f"leaving out the node at {node.address}: {cause(error)}")
    if not models:
        raise TunerError("no node can tune; each needs attention-tuner and PyTorch installed")
    pools = [_pool(surveys, on_cpu, progress) for surveys in models.values()]
    return sorted(pools, key=lambda pool: (-pool.cards, pool.survey.facts.device.slug))


def cause(error: RayError) -> str:
    """One line, without the traceback that Ray puts round a task's own error."""
    inner = getattr(error, "cause", None) or error
    return str(inner).strip().partition("\n")[0] or type(inner).__name__


def _pool(surveys: dict[Node, Survey], on_cpu: bool, progress: Progress) -> Pool:
    # A run names one compiler, and only a task that asks for all of a node's cores has it alone.
    first = max(surveys, key=lambda node: node.cores)
    compiler, nodes = surveys[first].facts.versions["compiler"], []
    for node, found in surveys.items():
        if (other := found.facts.versions["compiler"]) != compiler:
            progress.warn(f"leaving out the node at {node.address}: it has {other}, not {compiler}")
        elif on_cpu and node.cores != first.cores:
            progress.warn(f"leaving out the node at {node.address}: it gives Ray fewer cores")
        else:
            nodes.append(node)
    return Pool(surveys[first], tuple(nodes))


def _card(nodes: Sequence[Node], on_cpu: bool) -> dict[str, Any]:
    if on_cpu:
        return {"num_cpus": nodes[0].cores}
    return {"num_gpus": 1, "num_cpus": min(node.cores // node.gpus for node in nodes)}
