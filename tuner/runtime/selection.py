"""Chooses what serves a call, tier by tier, and says why."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace

from tuner.backends import open_backend
from tuner.core import forks
from tuner.core.config import Config
from tuner.core.device import Device
from tuner.core.errors import unknown
from tuner.core.problem import Problem, Variant
from tuner.core.text import printable
from tuner.families.family import Family, likeliest_first
from tuner.jit.kernel import Attend, Kernel
from tuner.operations.inputs import Inputs
from tuner.runtime import back_ends, catalog, loading, modes, pytorch
from tuner.runtime.advice import tuning_command, with_shapes
from tuner.runtime.call import Call
from tuner.runtime.loading import Recipe
from tuner.store.lookup import Choice
from tuner.store.tiers import Match

_NEEDS_GRADIENT = (
    "the call needs gradients, and the kernels have no backward pass; "
    "for inference, run under torch.no_grad()"
)
_ONLY_MATH = (
    "only PyTorch's math back end is enabled, as in sdpa_kernel(SDPBackend.MATH), so that serves; "
    'pass kernel="own" for one of ours'
)
_NOT_LOADED = (
    "a kernel cannot be loaded during a graph capture, so PyTorch serves its calls in this graph; "
    "call tuner.preload(workload) before capturing"
)


@dataclass(frozen=True)
class Explanation:
    """What serves a call."""

    kernel: str  # a family's name, or "torch"
    config: dict[str, object]
    source: str  # exact, nearest, related, untuned, default or unsupported
    reason: str


Account = tuple[str, str]  # an explanation's source and reason


@dataclass(frozen=True)
class Selection:
    account: Callable[[], Account]  # worked out on demand: a generation selects at every token
    # An `Attend` is one of PyTorch's fused kernels. None: PyTorch takes the call as it came.
    server: Kernel | Attend | None = None
    back_end: str | None = None  # PyTorch's, where an entry or the application chose it
    lasting: bool = True  # whether equal calls may reuse it
    tuning_command: Callable[[], str | None] = lambda: None  # if PyTorch serves for want of tuning

    def explanation(self) -> Explanation:
        source, reason = self.account()
        reason = printable(reason)  # it quotes lookup files and their paths
        if isinstance(kernel := self.server, Kernel):
            return Explanation(kernel.family.name, dict(kernel.config), source, reason)
        config: dict[str, object] = {"backend": self.back_end} if self.back_end else {}
        return Explanation("torch", config, source, reason)


class _NotLoaded(Exception):
    """The kernel that should serve would have to be loaded in the middle of a capture."""


def require_kernel_name(wanted: str | None) -> None:
    if wanted is not None and wanted not in (names := ("own", "torch", *catalog.family_names())):
        raise unknown("kernel", wanted, names)


@forks.delayed()
def select(call: Call, inputs: Inputs | None) -> Selection:
    """`inputs` is None if the call is beyond every kernel."""
    wanted = call.options.kernel
    require_kernel_name(wanted)
    if inputs is None:
        return Selection(lambda: ("unsupported", call.refusal() or ""), lasting=False)
    if wanted in (None, "torch") and back_ends.only_math():
        return Selection(lambda: ("unsupported", _ONLY_MATH), back_end="math")
    if call.needs_gradient:
        return Selection(lambda: ("unsupported", _NEEDS_GRADIENT))
    try:
        selector = _Selector(call, inputs)
        return selector.measured() or selector.untuned() or selector.default()
    except _NotLoaded:
        catalog.warn_once(_NOT_LOADED)
        return Selection(lambda: ("unsupported", _NOT_LOADED), lasting=False)


class _Selector:
    def __init__(self, call: Call, inputs: Inputs) -> None:
        self._call = call
        self._inputs = inputs
        self._problem = inputs.problem
        self._variant = inputs.variant
        self._wanted = call.options.kernel
        self._backend = open_backend(str(inputs.query.device))
        self._device = self._backend.device
        self._passed_over: list[str] = []

    def measured(self) -> Selection | None:
        for match in catalog.tiers(self._device).matches(self._problem, self._is_wanted):
            account = functools.partial(_provenance, match)
            for choice in (c for c in match.entry.choices if self._is_wanted(c.kernel)):
                if choice.kernel != "torch":
                    if kernel := self._tuned_kernel(match, choice):
                        return Selection(account, kernel)
                elif attend := pytorch.tuned(self._call, self._inputs, match):
                    return Selection(account, attend, choice.config.get("backend"))
        return None

    def untuned(self) -> Selection | None:
        if self._wanted == "torch":
            subject = "PyTorch was asked for, and none of its kernels"
            return self._untuned(subject, pytorch.usual(self._call, self._inputs))
        if self._wanted is None and (attend := pytorch.usual(self._call, self._inputs)):
            return self._untuned("nothing", attend)
        return None

    def default(self) -> Selection:
        names = catalog.family_names() if self._wanted in (None, "own") else (self._wanted,)
        families = likeliest_first(map(catalog.family, names), self._problem)
        why = "one of ours was asked for" if self._wanted else "PyTorch has no fused kernel for it"
        refusals = []
        for family in families:
            refusal = family.refusal(self._problem, self._device) or self._call_refusal(family)
            kernel = refusal or self._default_kernel(family)
            if isinstance(kernel, Kernel):
                return Selection(functools.partial(self._default, why, family), kernel)
            refusals.append(f"{family.name}: {kernel}")
        return Selection(lambda: _unserved(refusals))

    def _is_wanted(self, kernel: str) -> bool:
        return self._wanted in (None, kernel, None if kernel == "torch" else "own")

    def _call_refusal(self, family: Family) -> str | None:
        """Why it cannot serve this call, for a reason that is no part of the problem."""
        if self._call.options.return_lse and not family.writes_lse:
            return "it gives no log-sum-exp"
        return None

    def _untuned(self, subject: str, attend: Attend | None) -> Selection:
        """PyTorch serves. Tuning is advised only if some family could take part in it."""

        def account() -> Account:
            if isinstance(tunable := self._tunable_family(), list):
                return _unserved(tunable)
            return "untuned", self._advice(subject, tunable)

        def command() -> str | None:
            tunable = self._tunable_family()
            return None if isinstance(tunable, list) else tuning_command(self._backend, tunable)

        return Selection(account, attend, tuning_command=command)

    def _tunable_family(self) -> Family | list[str]:
        """The first that could serve, or why each cannot."""
        refusals = []
        for family in map(catalog.family, catalog.family_names()):
            refusal = family.refusal(self._problem, self._device)
            if not refusal and self._starting_recipe(family):
                return family
            refusals.append(f"{family.name}: {refusal or 'no config fits'}")
        return refusals

    def _default(self, why: str, family: Family) -> Account:
        return "default", self._advice(f"{why}, and nothing", family)

    def _advice(self, subject: str, family: Family) -> str:
        command = with_shapes(tuning_command(self._backend, family), [self._problem])
        if self._passed_over:
            return f"{self._passed_over[0]}; to tune this call anew, run `{command}`"
        return f"{subject} was measured for this call; to tune it, run `{command}`"

    def _tuned_kernel(self, match: Match, choice: Choice) -> Kernel | None:
        kernel: Kernel | str
        if choice.kernel in catalog.family_names():
            family = catalog.family(choice.kernel)
            if self._call_refusal(family):
                return None
            config = family.resolve(choice.config, self._problem, self._device, self._variant)
            if isinstance(config, Config):
                kernel = self._load(Recipe(family, self._variant, config, self._problem))
            elif config.of_problem and match.source != "exact":
                return None  # the entry is sound, only not at these sizes
            else:
                kernel = config.reason
        else:
            kernel = "it is not a built-in family, and its search space was not given to tuner.use"
        if isinstance(kernel, Kernel):
            return kernel
        self._passed_over.append(
            f"passing over the {choice.kernel} entry for {match.entry.problem} "
            f"in {match.file.path}: {kernel}"
        )
        catalog.warn_once(self._passed_over[-1])
        return None

    def _starting_recipe(self, family: Family) -> Recipe | None:
        problem = self._problem
        if problem.q_len < problem.kv_len:  # a growing cache asks anew only when it has doubled
            problem = replace(problem, kv_len=1 << (problem.kv_len - 1).bit_length())
        recipe = _default_recipe(family, problem, self._variant, self._device)
        if recipe is None or family.size_refusal(self._problem, recipe.config, self._device):
            recipe = _default_recipe(family, self._problem, self._variant, self._device)
        return recipe

    def _default_kernel(self, family: Family) -> Kernel | str:
        if (recipe := self._starting_recipe(family)) is None:
            return "no config fits"
        if isinstance(kernel := self._load(recipe), str):
            catalog.warn_once(f"passing over the default config of {family.name}: {kernel}")
        return kernel

    def _load(self, recipe: Recipe) -> Kernel | str:
        if known := loading.outcome(self._backend, recipe):
            return known
        if modes.capturing(self._backend.torch_device):
            raise _NotLoaded
        loading.load(self._backend, [recipe])
        return self._load(recipe)


@functools.lru_cache(maxsize=256)
def _default_recipe(
    family: Family, problem: Problem, variant: Variant, device: Device
) -> Recipe | None:
    starts = family.starts(problem, variant, device)
    return Recipe(family, variant, starts[0], problem) if starts else None


def _provenance(match: Match) -> Account:
    device = match.file.lookup.device.name
    return match.source, f"tuned for {match.entry.problem} on {device}, in {match.file.path}"


def _unserved(refusals: list[str]) -> Account:
    return "unsupported", f"no kernel serves it ({'; '.join(refusals)})"
