"""Looks for what serves one pass, tier by tier: entries, evidence, PyTorch, then a default."""

import functools
import itertools
from collections.abc import Callable, Iterable
from dataclasses import replace

from tuner.backends import open_backend
from tuner.core.config import Config
from tuner.core.device import Device
from tuner.core.problem import Problem, Variant
from tuner.families import backward_name
from tuner.families.family import Family, likeliest_first, with_rounded_keys
from tuner.jit.kernel import Attend, Kernel
from tuner.operations.inputs import Inputs
from tuner.runtime import catalog, loading, modes, pytorch
from tuner.runtime.advice import tuning_command, with_shapes
from tuner.runtime.call import Call
from tuner.runtime.explanation import Account, Selection
from tuner.runtime.loading import Recipe
from tuner.runtime.ragged.call import RaggedCall
from tuner.runtime.uncompiled import uncompiled_matches
from tuner.store.evidence import SOURCE, Evidence
from tuner.store.lookup import Choice
from tuner.store.tiers import Match


class NotLoaded(Exception):
    """The kernel that should serve would have to be loaded in the middle of a capture."""


class Selector:
    """Chooses for one pass of a call. `inputs` are those of its forward pass."""

    def __init__(self, call: Call | RaggedCall, inputs: Inputs, problem: Problem) -> None:
        self._call = call
        self._inputs = inputs
        self._problem = problem
        self._variant = problem.variant(inputs.variant.mask == "bias_fp32")
        self._names = catalog.family_names(problem.operation)
        self._wanted = wanted = call.options.kernel
        if problem.operation == "backward" and wanted and wanted not in ("own", "torch"):
            self._wanted = backward_name(wanted)
        self._backend = open_backend(str(inputs.query.device))
        self._device = self._backend.device
        self._passed_over: list[str] = []
        self._is_refitted = False

    def best(self) -> Selection:
        why = "one of ours was asked for" if self._wanted else "PyTorch has no fused kernel for it"
        return self.measured() or self.untuned() or self.default(why)

    def measured(self) -> Selection | None:
        """What the lookup files choose: by an entry within reach, or else by similar entries."""
        selection = self._measured()
        return self._noting_a_refit(selection) if selection else None

    def _noting_a_refit(self, selection: Selection) -> Selection:
        if self._is_refitted:
            return replace(selection, account=functools.partial(_refitted, selection.account))
        return selection

    def _measured(self) -> Selection | None:
        matches = catalog.tiers(self._device).matches(self._problem, self._is_wanted)
        if first := next(matches, None):
            return self._by_entries(
                itertools.chain([first], matches), self._tuned_kernel, provenance
            )
        evidence = catalog.evidence(self._device).about(self._problem)
        ours = evidence and self._ours_by(evidence)
        # Entries that had such a mask, at such sizes, say more than those that had none.
        if self._call.compiled and not (evidence and ours and evidence.lenders):
            uncompiled = uncompiled_matches(self._problem, self._device, self._is_wanted)
            inferred = (replace(match, source=SOURCE) for match in uncompiled)
            ours = self._by_entries(inferred, self._lent_or_default, _uncompiled_provenance) or ours
        return ours or (self._pytorchs_by(evidence) if evidence else None)

    def untuned(self) -> Selection | None:
        """PyTorch's own choice, if it was asked for, or nothing was and it has a fused kernel."""
        if self._wanted == "torch":
            return replace(self.as_it_came(), server=pytorch.usual(self._call, self._inputs))
        if self._wanted is None and (attend := pytorch.usual(self._call, self._inputs)):
            return self._untuned("nothing", attend)
        return None

    def as_it_came(self) -> Selection:
        """PyTorch serves, by whatever kernel it chooses."""
        asked = "PyTorch was asked for, and none of its kernels"
        return self._untuned(asked if self._wanted else "nothing", None)

    def default(self, why: str) -> Selection:
        """The default config of the first family that can serve. `why` begins the explanation."""
        names = [name for name in self._names if self._is_wanted(name)]
        families = likeliest_first(map(catalog.family, names), self._problem)
        refusals = [] if names else [f"{self._call.options.kernel} has no backward pass"]
        for family in families:
            refusal = family.refusal(self._problem, self._device) or self._call_refusal(family)
            kernel = refusal or self._default_kernel(family)
            if isinstance(kernel, Kernel):
                account = functools.partial(self._default, why, family)
                return self._noting_a_refit(Selection(account, kernel))
            refusals.append(f"{family.name}: {kernel}")
        return Selection(lambda: _unserved(refusals))

    def _by_entries(
        self,
        matches: Iterable[Match],
        kernel_of: Callable[[Match, Choice], Kernel | None],
        account_of: Callable[[Match], Account],
    ) -> Selection | None:
        """The first of their choices that can run."""
        for match in matches:
            account = functools.partial(account_of, match)
            for choice in (c for c in match.entry.choices if self._is_wanted(c.kernel)):
                if not choice.candidate.library:
                    if kernel := kernel_of(match, choice):
                        return Selection(account, kernel)
                elif attend := pytorch.tuned(self._call, self._inputs, match):
                    return Selection(account, attend, choice.config.get("backend"))
        return None

    def _lent_or_default(self, match: Match, choice: Choice) -> Kernel | None:
        """Where a config has no room for the mask, its family's default serves."""
        if (family := self._able_family(choice.kernel)) is None:
            return None
        kernel = self._lent_kernel(family, match, choice) or self._default_kernel(family)
        return kernel if isinstance(kernel, Kernel) else None

    def _lent_kernel(self, family: Family, match: Match, choice: Choice) -> Kernel | None:
        config = family.resolve(choice.config, self._problem, self._device, self._variant)
        if not isinstance(config, Config):  # one that needs bf16, say, is not lent to fp16
            return None
        kernel = self._load_fitted(family, config, match.entry.problem)
        return kernel if isinstance(kernel, Kernel) else None

    def _ours_by(self, evidence: Evidence) -> Selection | None:
        """One of our kernels, if the evidence favours ours or PyTorch is not going to serve.

        A similar entry's config is tried first. A default follows only if the evidence favours
        ours.
        """
        wins = evidence.favours_ours
        if self._wanted is None and not wins and pytorch.usual(self._call, self._inputs):
            return None
        for match in evidence.lenders:
            ours = match.entry.own or match.entry
            family = self._able_family(ours.kernel)
            if family and (kernel := self._lent_kernel(family, match, ours)):
                return Selection(functools.partial(_inference, evidence, match), kernel)
        winners = dict.fromkeys(match.entry.kernel for match in evidence.witnesses if wins)
        for family in likeliest_first(filter(None, map(self._able_family, winners)), self._problem):
            if isinstance(default := self._default_kernel(family), Kernel):
                return Selection(functools.partial(_inference, evidence, None), default)
        return None

    def _pytorchs_by(self, evidence: Evidence) -> Selection | None:
        """The back end that was fastest on a similar entry, since PyTorch's own choice may be slow.

        The call still counts as untuned.
        """
        if not (self._is_wanted("torch") and (untuned := self.untuned())):
            return None

        def account() -> Account:
            source, reason = untuned.account()
            return source, f"{evidence}. But {reason}" if source == "untuned" else reason

        match = evidence.pytorchs_best
        if match and (attend := pytorch.tuned(self._call, self._inputs, match)):
            back_end = match.entry.config.get("backend")
            return replace(untuned, account=account, server=attend, back_end=back_end)
        return replace(untuned, account=account)

    def _able_family(self, name: str) -> Family | None:
        if name not in self._names or not self._is_wanted(name):
            return None
        family = catalog.family(name)
        refusal = family.refusal(self._problem, self._device) or self._call_refusal(family)
        return None if refusal else family

    def _is_wanted(self, kernel: str) -> bool:
        return self._wanted in (None, kernel, None if kernel == "torch" else "own")

    def _call_refusal(self, family: Family) -> str | None:
        """Why it cannot serve this call, for a reason that is no part of the problem."""
        if self._call.options.return_lse and not family.writes_lse:
            return "it gives no log-sum-exp"
        if not (family.takes_scale or self._inputs.has_default_scale):
            return "its function does not take scale"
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
        for family in map(catalog.family, self._names):
            refusal = family.refusal(self._problem, self._device)
            if not refusal and self._default_config(family) is not None:
                return family
            refusals.append(f"{family.name}: {refusal or 'no config fits'}")
        return refusals

    def _default(self, why: str, family: Family) -> Account:
        return "default", self._advice(f"{why}, and nothing", family)

    def _advice(self, subject: str, family: Family) -> str:
        shapes = dict.fromkeys((self._inputs.problem, self._problem))  # training needs both passes
        command = with_shapes(tuning_command(self._backend, family), shapes)
        if self._passed_over:
            return f"{self._passed_over[0]}; to tune this call anew, run `{command}`"
        return f"{subject} was measured for this call; to tune it, run `{command}`"

    def _tuned_kernel(self, match: Match, choice: Choice) -> Kernel | None:
        kernel: Kernel | str
        if choice.kernel in self._names:
            family = catalog.family(choice.kernel)
            if self._call_refusal(family):
                return None
            config = family.resolve(choice.config, self._problem, self._device, self._variant)
            if isinstance(config, Config):
                kernel = self._load_fitted(family, config, match.entry.problem)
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

    def _default_config(self, family: Family) -> Config | None:
        config = _first_start(family, with_rounded_keys(self._problem), self._variant, self._device)
        if config is None or family.size_refusal(self._problem, config, self._device):
            config = _first_start(family, self._problem, self._variant, self._device)
        return config

    def _default_kernel(self, family: Family) -> Kernel | str:
        if (config := self._default_config(family)) is None:
            return "no config fits"
        if isinstance(kernel := self._load_fitted(family, config, tuned=None), str):
            catalog.warn_once(f"passing over the default config of {family.name}: {kernel}")
        return kernel

    def _load_fitted(self, family: Family, config: Config, tuned: Problem | None) -> Kernel | str:
        problem, variant = self._problem, self._variant
        fitted = family.refitted(config, tuned, problem, variant, self._device)
        if fitted != config:
            kernel = self._load(Recipe(family, variant, fitted, problem))
            if isinstance(kernel, Kernel):
                self._is_refitted = True
                return kernel
        return self._load(Recipe(family, variant, config, problem))

    def _load(self, recipe: Recipe) -> Kernel | str:
        if known := loading.outcome(self._backend, recipe):
            return known
        if modes.capturing(self._backend.torch_device):
            raise NotLoaded
        loading.load(self._backend, [recipe])
        return self._load(recipe)


@functools.lru_cache(maxsize=256)
def _first_start(
    family: Family, problem: Problem, variant: Variant, device: Device
) -> Config | None:
    return next(iter(family.starts(problem, variant, device)), None)


def provenance(match: Match) -> Account:
    device = match.file.lookup.device.name
    return match.source, f"tuned for {match.entry.problem} on {device}, in {match.file.path}"


def _refitted(account: Callable[[], Account]) -> Account:
    source, reason = account()
    return source, f"{reason}. A starting config whose tiles fit this call far better serves"


def _uncompiled_provenance(match: Match) -> Account:
    return SOURCE, f"compiled code spells out the mask of what was {provenance(match)[1]}"


def _inference(evidence: Evidence, lender: Match | None) -> Account:
    config = f"that of {lender.entry.problem}" if lender else "the default"
    return SOURCE, f"{evidence}. The config is {config}"


def _unserved(refusals: list[str]) -> Account:
    return "unsupported", f"no kernel serves it ({'; '.join(refusals)})"
