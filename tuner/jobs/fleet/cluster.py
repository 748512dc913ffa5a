"""Starting or joining a Ray cluster, and what its nodes have."""

import contextlib
import importlib.util
import logging
import os
import socket
from collections.abc import Iterator
from dataclasses import dataclass
from unittest import mock
from urllib.parse import urlsplit

from tuner.core.errors import TunerError, UsageError

_CONNECT_S = 10
_OBJECT_STORE_BYTES = 100 * 2**20  # only trials pass through it; Ray would take 30% of the memory
# Despite its name, the second variable applies on Linux too. With it Ray takes the loopback address
# as its own. Without it Ray finds its address by connecting a socket to a public host.
_PRIVATE = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


@dataclass(frozen=True)
class Node:
    id: str
    address: str
    cores: int
    gpus: int


def require_ray() -> None:
    if importlib.util.find_spec("ray") is None:
        raise UsageError("--ray needs Ray; install it with: pip install 'ray>=2.49'")


@contextlib.contextmanager
def kept_private() -> Iterator[None]:
    """A Ray that is started inside this talks to this machine alone."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ, _PRIVATE))
        try:
            # For a Ray that was imported before, and so has read the environment already.
            stack.enter_context(mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False))
            # Even with the dashboard and the statistics off, Ray starts the process that serves
            # them, and that asks the clouds' metadata addresses. No option leaves it out.
            stack.enter_context(mock.patch("ray._private.node.Node.start_api_server"))
        except (AttributeError, ImportError):
            raise TunerError(
                "this version of Ray cannot be kept to this machine; start it yourself with "
                "`ray start --head`, and give --ray auto"
            ) from None
        yield


@contextlib.contextmanager
def connected(address: str) -> Iterator[None]:
    """An application that is connected already keeps its connection, and its cluster is used."""
    with kept_private() if address == "local" else contextlib.nullcontext():
        import ray

        if ray.is_initialized():
            yield
            return
        own = {"include_dashboard": False, "object_store_memory": _OBJECT_STORE_BYTES}
        if address not in ("local", "auto"):
            _require_reachable(address)
        try:
            ray.init(
                address,
                logging_level=logging.ERROR,
                log_to_driver=False,
                **(own if address == "local" else {}),  # type: ignore[arg-type]
            )
        except Exception as error:  # Ray raises many kinds, the bare one among them
            ray.shutdown()
            raise TunerError(f"cannot use Ray at {address}: {str(error).strip()}") from None
        try:
            yield
        finally:
            ray.shutdown()


def living_nodes() -> list[Node]:
    import ray

    return [
        Node(
            node["NodeID"],
            node["NodeManagerAddress"],
            int(node["Resources"].get("CPU", 0)),
            int(node["Resources"].get("GPU", 0)),
        )
        for node in ray.nodes()
        if node["Alive"]
    ]


def _require_reachable(address: str) -> None:
    """Ray itself would go on trying a wrong address for minutes."""
    try:
        parts = urlsplit(address if "://" in address else f"ray://{address}")
        if not (parts.scheme == "ray" and parts.hostname and parts.port):
            raise ValueError
    except ValueError:
        raise UsageError(f"--ray must be local, auto or HOST:PORT, not {address!r}") from None
    try:
        socket.create_connection((parts.hostname, parts.port), _CONNECT_S).close()
    except OSError as error:
        raise TunerError(
            f"no Ray cluster answers at {address} ({error.strerror or error}); "
            "give the address that `ray start --head` printed"
        ) from None
