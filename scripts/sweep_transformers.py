#!/usr/bin/env python3
"""Compares attn_implementation="tuner" with "eager" on the installed Transformers' architectures.

\b
    python -m scripts.sweep_transformers [ARCHITECTURE]...

Each is built tiny and run unpadded and padded on either side, on a prompt and in cached
generation. The exit status is 1 if any is wrong.
"""

import copy
import enum
import gc
import inspect
import itertools
import multiprocessing
import resource
import signal
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

import click
import psutil
import torch
import transformers
from transformers import AttentionInterface, PreTrainedModel
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

from scripts import tiny_inputs, tiny_models
from scripts.tiny_inputs import Inputs
from tuner.cli.output import json_option, print_json
from tuner.runtime import huggingface

TOLERANCE = 1e-3  # of the largest value in a result
PLANTED_FACTOR = 1.2  # of the scores: a model counts only if this error shows in its results
GAINS = (1.0, 0.1)  # of the weights; the second is for models that the first makes chaotic
PADDING = 5
LIMIT_CPU_S, LIMIT_BYTES = 20, 4 << 30

Use = partial[list[torch.Tensor]]  # of a model, with `inputs` among its keywords


class Outcome(enum.StrEnum):
    SERVED = "served"  # eager's result, through our function
    OWN_CODE = "served by its own code"  # eager's result, and our function was never called
    REFUSED = "refused"
    NOT_BUILDABLE = "not buildable"
    WRONG = "wrong"


@dataclass(frozen=True)
class Finding:
    architecture: str
    outcome: Outcome
    detail: str
    numeric: bool = False  # wrong in its values, and not by an exception


def prompt(model: PreTrainedModel, inputs: Inputs) -> list[torch.Tensor]:
    """Every result, but for the rows of padding, which mean nothing."""
    result = model(**inputs)
    if isinstance(result, Mapping) and not inputs.get("output_attentions"):
        result = {name: part for name, part in result.items() if "attentions" not in name}
    results = _tensors(result)
    if (mask := inputs.get("attention_mask")) is None:
        return results

    def without_padding(each: torch.Tensor) -> torch.Tensor:
        if each.shape[:2] == mask.shape:
            return each[mask.bool()]
        # Some models add a token at the end, or have fewer positions than their mask has.
        if each.ndim == 3 and not mask[0, 0] and not model.config.is_encoder_decoder:
            return each.flatten(0, 1)[PADDING:] if each.shape[1] > 2 * PADDING else each
        return each

    return list(map(without_padding, results))


def generation(model: PreTrainedModel, inputs: Inputs, **options: Any) -> list[torch.Tensor]:
    inputs = {name: value for name, value in inputs.items() if name != "decoder_input_ids"}
    options |= {"max_new_tokens": 2, "do_sample": False, "num_beams": 1, "disable_compile": True}
    options |= {"eos_token_id": None, "pad_token_id": 0, "forced_eos_token_id": None}
    if model.config.is_encoder_decoder:
        options["decoder_start_token_id"] = 2
    result = model.generate(**inputs, **options, output_logits=True, return_dict_in_generate=True)
    return list(result.logits)


def _tensors(result: Any) -> list[torch.Tensor]:
    if isinstance(result, torch.Tensor):
        return [result] if result.is_floating_point() and result.numel() else []
    parts = result.values() if isinstance(result, Mapping) else result
    nested = isinstance(result, Mapping | tuple | list)
    return [tensor for part in parts for tensor in _tensors(part)] if nested else []


def uses(model: PreTrainedModel, inputs: Inputs) -> Iterator[tuple[str, Use]]:
    batches = {"unpadded": inputs}
    if "attention_mask" in inputs:
        for side, hidden in (("left", slice(PADDING)), ("right", slice(-PADDING, None))):
            mask = inputs["attention_mask"].clone()
            if mask.shape[1] > 1000:  # samples of sound, of which hundreds make one position
                mask = torch.ones(len(mask), 20, dtype=mask.dtype)
            mask[0, hidden] = 0
            mask = mask.repeat_interleave(inputs["attention_mask"].shape[1] // mask.shape[1], 1)
            batches[f"{side}-padded"] = inputs | {"attention_mask": mask}
    for name, batch in batches.items():
        yield f"{name} prompt", partial(prompt, inputs=batch)
        if model.can_generate() and name != "right-padded":
            yield f"{name} generation", partial(generation, inputs=batch)
    if model.can_generate():
        yield "static cache", partial(generation, inputs=inputs, cache_implementation="static")
    if "logits_to_keep" in inspect.signature(model.forward).parameters:
        yield "last logits", partial(prompt, inputs=inputs | {"logits_to_keep": 3})
    yield "weights", partial(prompt, inputs=inputs | {"output_attentions": True})


def _run(use: Use, model: PreTrainedModel) -> list[torch.Tensor]:
    torch.default_generator.manual_seed(0)  # some models draw random numbers even in evaluation
    return use(model, inputs=copy.deepcopy(use.keywords["inputs"]))  # and some write to them


def _working_reference(architecture: str, gain: float) -> tuple[PreTrainedModel, Any, Inputs]:
    """The first tiny model and inputs that "eager" runs. Raises the first error if none does."""
    errors: list[Exception] = []
    for kind, cut in itertools.product(tiny_models.model_classes(architecture), tiny_models.CUTS):
        try:
            config = tiny_models.small_config(architecture, cut)
            model = tiny_models.reference_model(kind, config, gain)
        except Exception as error:
            errors.append(error)
            continue
        for inputs in tiny_inputs.guessed(model):
            try:
                if (results := prompt(model, inputs)) and not any(r.isnan().any() for r in results):
                    return model, config, inputs
            except Exception as error:
                errors.append(error)
    raise errors[0] if errors else LookupError("no model class gives a result")


@contextmanager
def _intercepted(name: str, query_factor: float = 1) -> Iterator[list[bool]]:
    """Yields for each call whether its mask was boolean. A `query_factor` plants an error."""
    boolean_masks: list[bool] = []
    function = AttentionInterface()[name]

    def counting(module: Any, query: torch.Tensor, *arguments: Any, **keywords: Any) -> Any:
        mask = arguments[2] if len(arguments) > 2 else keywords.get("attention_mask")
        boolean_masks.append(mask is not None and mask.dtype == torch.bool)
        return function(module, query * query_factor, *arguments, **keywords)

    AttentionInterface.register(name, counting)
    try:
        yield boolean_masks
    finally:
        AttentionInterface.register(name, function)


def _agree(actual: list[torch.Tensor], expected: list[torch.Tensor]) -> bool:
    def close(ours: torch.Tensor, eager: torch.Tensor) -> bool:
        # Logits that a model rules out are huge, and would excuse any error in the others.
        largest = eager.abs().where(eager.abs() < 1e4, 0).max().item()
        return torch.allclose(ours, eager, rtol=1e-4, atol=TOLERANCE * largest, equal_nan=True)

    shapes = [each.shape for each in actual] == [each.shape for each in expected]
    return shapes and all(map(close, actual, expected))


def _line(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"


@dataclass(frozen=True)
class Reference:
    """A tiny model under "eager", and its result in each use that it can do."""

    architecture: str
    model: PreTrainedModel
    config: Any
    cases: dict[str, tuple[Use, list[torch.Tensor]]]

    @staticmethod
    @torch.no_grad()
    def build(architecture: str, gain: float) -> "Reference":
        model, config, inputs = _working_reference(architecture, gain)
        cases = {}
        for name, use in uses(model, inputs):
            with suppress(Exception):  # what "eager" cannot do has no right answer
                cases[name] = use, _run(use, model)
        return Reference(architecture, model, config, cases)

    @torch.no_grad()
    def is_stable(self) -> bool:
        """Whether eager gives its own result again from weights that differ as by rounding."""
        twin = self.twin("eager")
        for parameter in filter(torch.is_floating_point, twin.parameters()):
            parameter.mul_(1 + 1e-6 * torch.randn_like(parameter))
        return all(_agree(_run(use, twin), expected) for use, expected in self.cases.values())

    def agrees_with_default(self, name: str, actual: list[torch.Tensor]) -> bool:
        """For a model that makes a boolean mask: eager adds it to the scores and hides nothing."""
        if name == "weights":  # the default implementation gives none, but gives all the rest
            rest = _run(self.cases["unpadded prompt"][0], self.twin(None))
            found = all(any(_agree([ours], [theirs]) for ours in actual) for theirs in rest)
            return found and len(actual) == len(self.cases[name][1])
        return _agree(actual, _run(self.cases[name][0], self.twin(None)))

    def twin(self, implementation: str | None) -> PreTrainedModel:
        model = tiny_models.build(type(self.model), self.config, implementation)
        model.load_state_dict(self.model.state_dict())
        return model

    @torch.no_grad()
    def judge(self, implementation: str = huggingface.NAME) -> Finding:
        found, name, as_default = partial(Finding, self.architecture), "loading", []
        try:
            ours = self.twin(implementation)
            with _intercepted(implementation) as boolean_masks:
                for name, (use, expected) in self.cases.items():
                    if _agree(actual := _run(use, ours), expected):
                        continue
                    if not (any(boolean_masks) and self.agrees_with_default(name, actual)):
                        return found(Outcome.WRONG, f"{name}: differs from eager", numeric=True)
                    as_default.append(name)
        except huggingface.ModelRefused as error:
            return found(Outcome.REFUSED, f"{name}: {_line(error)}")
        except Exception as error:
            return found(Outcome.WRONG, f"{name}: {_line(error)}")
        detail = f"{type(ours).__name__}: {', '.join(self.cases)}"
        if as_default:
            detail += f"; as the default and not as eager: {', '.join(as_default)}"
        if not boolean_masks:  # no call reached our function
            return found(Outcome.OWN_CODE, detail)
        with _intercepted(implementation, query_factor=PLANTED_FACTOR):
            if all(_agree(_run(use, ours), expected) for use, expected in self.cases.values()):
                return found(Outcome.NOT_BUILDABLE, "the tiny model hides an error in attention")
        return found(Outcome.SERVED, detail)


def examine(architecture: str, on_built: Callable[[], object] = lambda: None) -> Finding:
    for gain in GAINS:
        try:
            reference = Reference.build(architecture, gain)
        except Exception as error:
            return Finding(architecture, Outcome.NOT_BUILDABLE, _line(error))
        on_built()
        finding = reference.judge()
        if not finding.numeric or reference.is_stable():
            return finding
    return Finding(architecture, Outcome.NOT_BUILDABLE, "rounding alone changes eager's result")


def examine_in_child(architecture: str) -> Finding:
    """A fork has the imports already, and a model that runs away takes only the fork with it."""

    def work(pipe: Connection) -> None:
        memory = psutil.Process().memory_info().vms + LIMIT_BYTES
        resource.setrlimit(resource.RLIMIT_AS, (memory, memory))
        signal.setitimer(signal.ITIMER_PROF, LIMIT_CPU_S)

        def on_built() -> None:
            pipe.send(Finding(architecture, Outcome.WRONG, 'the process died under "tuner"'))
            signal.setitimer(signal.ITIMER_PROF, 10 * LIMIT_CPU_S)

        pipe.send(examine(architecture, on_built))

    receiver, sender = multiprocessing.Pipe(duplex=False)
    child = multiprocessing.get_context("fork").Process(target=work, args=(sender,))
    child.start()
    sender.close()
    finding = Finding(architecture, Outcome.NOT_BUILDABLE, "it needs too much time or memory")
    with receiver, suppress(EOFError):
        while True:
            finding = receiver.recv()
    child.join()
    return finding


@click.command(help=__doc__)
@click.argument("architectures", nargs=-1)
@json_option
def main(architectures: tuple[str, ...], as_json: bool) -> None:
    if unknown := set(architectures) - set(CONFIG_MAPPING_NAMES):
        raise click.UsageError(f"Transformers has no architecture {', '.join(sorted(unknown))}")
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    examine("llama")  # makes the late imports once, and not in every child
    gc.freeze()  # or each child's collector would copy the parent's memory
    findings = []
    for architecture in architectures or sorted(CONFIG_MAPPING_NAMES):
        findings.append(found := examine_in_child(architecture))
        click.echo(f"{architecture}: {found.outcome}: {found.detail}", err=as_json)
    counts = {outcome: sum(f.outcome is outcome for f in findings) for outcome in Outcome}
    version = transformers.__version__
    if as_json:
        rows = [asdict(finding) for finding in findings]
        print_json({"transformers": version, "counts": counts, "architectures": rows})
    else:
        click.echo(f"Transformers {version}: " + ", ".join(f"{n} {o}" for o, n in counts.items()))
    raise SystemExit(1 if counts[Outcome.WRONG] else 0)


if __name__ == "__main__":
    main()
