"""Transformers models under `attn_implementation="tuner"`, and under `patch`."""

import contextlib
import subprocess
import sys

import pytest
import torch
import transformers
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

import tuner
from tests.runtime.answers import entry, write_lookup
from tests.runtime.watching import by_pytorch
from tuner.core.workload import read_workload
from tuner.operations.inputs import random_inputs
from tuner.runtime import catalog

TEXTS = ["A tuned kernel must give the same answer as the one that it replaces.", "Only faster."]
SMALL = {
    "vocab_size": 99,
    "hidden_size": 64,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "initializer_range": 0.1,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
GREEDY = {"do_sample": False, "max_new_tokens": 6, "pad_token_id": 0, "disable_compile": True}


def pretrained(kind, name, side, device):
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, padding_side=side)
        model = kind.from_pretrained(name, attn_implementation="tuner")
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return model.to(device), tokenizer(TEXTS, padding=True, return_tensors="pt").to(device)


def small(config, device):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="tuner").eval()
    mask = torch.ones(3, 21, dtype=torch.long)
    mask[1, :13] = mask[2, :2] = 0
    batch = {"input_ids": torch.randint(2, 99, (3, 21)) * mask, "attention_mask": mask}
    return model.to(device), {name: tensor.to(device) for name, tensor in batch.items()}


def generated_logits(model, batch, **options):
    result = model.generate(
        **batch, **GREEDY, **options, output_logits=True, return_dict_in_generate=True
    )
    return torch.stack(result.logits)


def give_entries(workload, results, device):
    """As if each row had been tuned, and our default had won."""
    entries = []
    for row in read_workload(workload):
        problem, inputs = row.problem, random_inputs(row.problem, device)
        ours = tuner.explain(*inputs.usual, enable_gqa=True, kernel="own", **inputs.further)
        entries.append(entry(problem.as_shape(), ours.kernel, **ours.config))
    write_lookup(results / "tuned.json", *entries, device=device)
    catalog.refresh()


@torch.no_grad()
def compare(model, run, results, device, route="tuner", reference="sdpa"):
    """Records `run`, has our kernels alone serve it, and returns the recorded problems."""
    model.set_attn_implementation(reference)
    expected = run()
    model.set_attn_implementation("tuner" if route == "tuner" else "sdpa")
    with tuner.record(workload := results / "shapes.csv"):
        torch.testing.assert_close(run(), expected, atol=2e-4, rtol=2e-4)
    give_entries(workload, results, device)
    with tuner.patch() if route == "patch" else contextlib.nullcontext():
        actual, pytorch_served = by_pytorch(run)
    assert not pytorch_served
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=2e-4)
    return [row.problem for row in read_workload(workload)]


@pytest.mark.slow
@pytest.mark.network
@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize(
    ("kind", "name"),
    [
        (AutoModelForCausalLM, "distilbert/distilgpt2"),
        (AutoModel, "distilbert/distilbert-base-uncased"),
    ],
)
def test_a_pretrained_model_on_a_padded_batch(results, kind, name, side):
    model, batch = pretrained(kind, name, side, "cpu")
    (problem,) = compare(model, lambda: model(**batch)[0], results, "cpu")
    assert (problem.mask_shape, problem.causal) == ("b11k", "gpt2" in name)


@pytest.mark.slow
@pytest.mark.network
@pytest.mark.parametrize("route", ["tuner", "patch"])
def test_a_pretrained_model_generates_the_same(results, route):
    model, batch = pretrained(AutoModelForCausalLM, "distilbert/distilgpt2", "left", "cpu")
    compare(model, lambda: generated_logits(model, batch), results, "cpu", route)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("window", [None, 8])
def test_grouped_heads_and_sliding_windows(device, results, window, cache):
    model, batch = small(transformers.MistralConfig(**SMALL, sliding_window=window), device)
    options = {"cache_implementation": cache} if cache == "static" else {}
    prompt, *steps = compare(
        model, lambda: generated_logits(model, batch, **options), results, device
    )
    # The kernels get a band, a padding mask and the KV heads as they are, never a dense mask.
    assert (prompt.causal, prompt.window_left) == (True, window and window - 1)
    assert prompt.kv_len == 21
    assert all((p.kv_heads, p.mask_shape) == (2, "b11k") for p in (prompt, *steps))


@pytest.mark.parametrize("window", [None, 8])
def test_a_prompt_in_two_chunks(results, window):
    model, batch = small(transformers.MistralConfig(**SMALL, sliding_window=window), "cpu")

    def run():
        tokens, mask = batch.values()
        cache = model(tokens[:, :15], mask[:, :15]).past_key_values
        return model(tokens[:, 15:], mask, past_key_values=cache).logits

    with torch.inference_mode():
        assert compare(model, run, results, "cpu")[1].align == "bottom_right"


def test_a_mask_that_was_changed_in_place_counts_as_changed(results):
    model, batch = small(transformers.LlamaConfig(**SMALL), "cpu")

    def show_everything(layer, arguments, keywords):
        keywords["attention_mask"].fill_(True)

    model.model.layers[1].register_forward_pre_hook(show_everything, with_kwargs=True)
    with torch.inference_mode():
        compare(model, lambda: model(**batch).logits, results, "cpu")


@pytest.mark.parametrize(
    "config",
    [
        transformers.Gemma2Config(**SMALL, attn_logit_softcapping=0.2, sliding_window=8),
        transformers.GptOssConfig(**SMALL, num_local_experts=4, sliding_window=8),
    ],
    ids=["softcap", "sinks"],
)
def test_what_only_eager_attention_gets_right(results, config):
    model, batch = small(config, "cpu")
    compare(model, lambda: generated_logits(model, batch), results, "cpu", reference="eager")


def test_training_gets_the_same_gradients():
    model, batch = small(transformers.LlamaConfig(**SMALL), "cpu")
    gradients = []
    for implementation in ("sdpa", "tuner"):
        model.set_attn_implementation(implementation)
        loss = model(**batch, labels=batch["input_ids"]).loss
        gradients.append(torch.autograd.grad(loss, list(model.parameters())))
    torch.testing.assert_close(*gradients)


def test_a_learnt_position_bias_trains_through_our_backward_pass():
    torch.manual_seed(0)
    sizes = {"d_model": 64, "d_ff": 32, "num_layers": 1, "num_heads": 2, "vocab_size": 99}
    config = transformers.T5Config(**sizes, dropout_rate=0.0, decoder_start_token_id=0)
    tokens = torch.randint(1, 99, (2, 12))
    batch = {"input_ids": tokens, "attention_mask": torch.arange(12) < torch.tensor([[12], [7]])}
    gradients = []
    for implementation in ("eager", "tuner"):
        torch.manual_seed(0)
        model = transformers.AutoModelForSeq2SeqLM.from_config(
            config, attn_implementation=implementation
        )
        with tuner.watch() as watched:
            loss = model(**batch, labels=tokens).loss
        gradients.append(torch.autograd.grad(loss, list(model.parameters())))
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=1e-4)
    assert "cpu.backward" in [row.kernel for row in watched.rows]


def test_sinks_and_dropout_reach_the_kernels_in_training():
    config = transformers.GptOssConfig(**SMALL, num_local_experts=4, sliding_window=8)
    model, batch = small(config, "cpu")
    sinks = [layer.self_attn.sinks for layer in model.model.layers]

    def of_sinks(implementation):
        model.set_attn_implementation(implementation)
        labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
        return torch.autograd.grad(model(**batch, labels=labels).loss, sinks)

    torch.testing.assert_close(of_sinks("tuner"), of_sinks("eager"), atol=1e-8, rtol=1e-3)
    for layer in model.train().model.layers:
        layer.self_attn.attention_dropout = 0.1
    with tuner.watch() as watched:
        of_sinks("tuner")
    assert {row.kernel for row in watched.rows} == {"cpu", "cpu.backward"}
    assert all(row.problem.endswith("sinks dropout=0.1") for row in watched.rows)


@torch.no_grad()
def test_a_model_compiles_to_one_graph():
    model, batch = small(transformers.LlamaConfig(**SMALL | {"num_hidden_layers": 1}), "cpu")
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(**batch).logits, model(**batch).logits, atol=1e-4, rtol=0)


@pytest.mark.slow
def test_importing_tuner_first_registers_it_too():
    program = """if True:
        import sys, tuner
        assert "transformers" not in sys.modules
        from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
        assert "tuner" in ALL_ATTENTION_FUNCTIONS
    """
    subprocess.run([sys.executable, "-c", program], check=True)
