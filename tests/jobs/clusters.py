"""A real Ray cluster on loopback. Run it in a `Child`, whose end takes every node along."""

import contextlib

from tuner.jobs.fleet.cluster import kept_private


class LoopbackCluster:
    def __init__(self, *cores):
        self._private = contextlib.ExitStack()
        self._private.enter_context(kept_private())
        from ray.cluster_utils import Cluster

        self._cluster = Cluster()
        options = {"include_dashboard": False, "object_store_memory": 80 * 2**20}
        self._nodes = [self._cluster.add_node(num_cpus=count, **options) for count in cores]

    def address(self):
        return self._cluster.address

    def kill(self, index):
        self._cluster.remove_node(self._nodes[index], allow_graceful=False)

    def shut_down(self):
        self._cluster.shutdown()
