"""What was chosen to serve a call, and why."""

from collections.abc import Callable
from dataclasses import dataclass

from tuner.core.text import printable
from tuner.jit.kernel import Attend, Kernel


@dataclass(frozen=True)
class Explanation:
    """What serves a call."""

    kernel: str  # a family's name, or "torch"
    config: dict[str, object]
    source: str  # exact, nearest, related, inferred, untuned, default or unsupported
    reason: str
    backward: "Explanation | None" = None  # the same of its backward pass, if it needs gradients


Account = tuple[str, str]  # an explanation's source and reason


@dataclass(frozen=True)
class Selection:
    """What was chosen to serve a call, in the form that a route is built from."""

    account: Callable[[], Account]  # worked out on demand: a generation selects at every token
    # An `Attend` is one of PyTorch's fused kernels. None: PyTorch takes the call as it came.
    server: Kernel | Attend | None = None
    back_end: str | None = None  # PyTorch's, where an entry or the application chose it
    reusable: bool = True  # by later calls with the same signature
    tuning_command: Callable[[], str | None] = lambda: None  # if PyTorch serves for want of tuning
    # Where the call needs gradients. If it is ours, `server` gives the log-sum-exp too.
    backward: "Selection | None" = None

    @property
    def differentiates(self) -> bool:
        """Whether the call needs gradients that are not left to the graph of PyTorch's call."""
        if self.backward is None:
            return False
        return isinstance(self.backward.server, Kernel) or isinstance(self.server, Kernel)

    def explanation(self) -> Explanation:
        source, reason = self.account()
        reason = printable(reason)  # it quotes lookup files and their paths
        backward = self.backward.explanation() if self.backward else None
        if isinstance(kernel := self.server, Kernel):
            return Explanation(kernel.family.name, dict(kernel.config), source, reason, backward)
        config: dict[str, object] = {"backend": self.back_end} if self.back_end else {}
        return Explanation("torch", config, source, reason, backward)
