"""Any model's code gives eager's result under `attn_implementation="tuner"`, or is refused."""

import copy

import pytest
import torch
import transformers
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, masking_utils
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.llama.modeling_llama import repeat_kv

import tuner
from tests.runtime.remote_code import HotAttention
from tests.runtime.test_huggingface import GREEDY, SMALL, generated_logits, pretrained, small
from tuner.core.workload import read_workload
from tuner.runtime import huggingface
from tuner.runtime.huggingface.masks import LazyMask

pytestmark = pytest.mark.filterwarnings("ignore:attention-tuner. transformers.models")


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def eager_attention_forward(module, query, key, value, mask, scaling, gain=1.0, **keywords):
    scores = gain * scaling * query @ key.mT + keywords.get("extra_scores", 0)
    weights = (scores if mask is None else scores + mask).softmax(-1)
    return (weights @ value).transpose(1, 2), weights


class NewAttention(torch.nn.Module):
    """A layer that Transformers does not have, in a model that claims to support "sdpa"."""

    is_causal = _supports_sdpa = True

    def __init__(self, llama, treat_mask, keywords):
        super().__init__()
        self.llama, self.treat_mask, self.keywords = llama, treat_mask, keywords
        self.config = llama.config

    def forward(self, hidden_states, attention_mask, **_):
        query, key, value = (
            project(hidden_states).unflatten(-1, (-1, 64)).transpose(1, 2)
            for project in (self.llama.q_proj, self.llama.k_proj, self.llama.v_proj)
        )
        name = self.config._attn_implementation
        function = ALL_ATTENTION_FUNCTIONS.get_interface(name, eager_attention_forward)
        tensors = query, repeat_kv(key, 2), repeat_kv(value, 2), self.treat_mask(attention_mask)
        output, weights = function(self, *tensors, scaling=0.125, **self.keywords)
        return self.llama.o_proj(output.flatten(2)), weights


def new_model(treat_mask=lambda mask: mask, **keywords):
    model, batch = small(transformers.LlamaConfig(**SMALL, use_cache=False), "cpu")
    for layer in model.model.layers:
        layer.self_attn = NewAttention(layer.self_attn, treat_mask, keywords)
    return model, batch


def assert_as_eager(model, batch, **options):
    real = batch["attention_mask"].bool()
    for inputs, rows in ((batch, real), ({"input_ids": batch["input_ids"]}, ...)):
        logits = []
        for implementation in ("tuner", "eager"):
            model.set_attn_implementation(implementation)
            logits.append(model(**inputs, **options).logits[rows])
        torch.testing.assert_close(*logits, atol=2e-4, rtol=2e-4)


def change_a_view(mask):
    mask[:, :, -4:, :][..., 15] = -1e9
    return mask


@pytest.mark.parametrize(
    "treat_mask",
    [
        lambda mask: mask + torch.arange(21.0) / 5,
        lambda mask: torch.cat([mask] * 4, dim=1),
        lambda mask: torch.where(mask == 0, 0.0, -1e9),
        lambda mask: torch.from_numpy(mask.numpy()),
        lambda mask: mask.to(torch.float64).float(),
        lambda mask: mask[:, :, -1:, :],
        lambda mask: mask.mT.mT,
        copy.deepcopy,
        change_a_view,
    ],
    ids=["add", "cat", "compare", "numpy", "cast", "last row", "transpose", "copy", "change"],
)
def test_a_layer_may_do_anything_with_its_mask(treat_mask):
    assert_as_eager(*new_model(treat_mask))


class Tagged(torch.Tensor):
    pass


def change_an_alias(mask):
    torch.Tensor(mask)[..., 15] = -1e9
    return mask


def copy_without_torch_function(mask):
    with torch._C.DisableTorchFunctionSubclass():
        return mask.clone()


CONVERSIONS = {
    "tensor": torch.tensor,
    "as_tensor": lambda mask: torch.as_tensor(mask, dtype=torch.float64).float(),
    "asarray": lambda mask: torch.asarray(mask, copy=True),
    "new_tensor": lambda mask: torch.ones(1).new_tensor(mask),
    "as_subclass": lambda mask: mask.as_subclass(torch.Tensor),
}
EAGER_CONVERSIONS = {
    "another subclass": lambda mask: mask.as_subclass(Tagged).as_subclass(torch.Tensor),
    "constructor": torch.Tensor,
    "new": lambda mask: torch.ones(1).new(mask),
    "set": lambda mask: torch.empty(0).set_(mask),
    "dlpack": torch.from_dlpack,
    "alias": change_an_alias,
    "no torch function": copy_without_torch_function,
}


@pytest.mark.filterwarnings("ignore:To copy construct")
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", CONVERSIONS | EAGER_CONVERSIONS)
def test_a_converted_mask_has_its_values(name, mode):
    model, batch = new_model((CONVERSIONS | EAGER_CONVERSIONS)[name])
    with mode():
        assert_as_eager(model, batch)


@pytest.mark.filterwarnings("ignore:To copy construct")
@pytest.mark.parametrize("made", ["outside", "inside"])
@pytest.mark.parametrize("name", CONVERSIONS)
def test_a_mask_that_compiled_code_converts_has_its_values(name, made):
    sizes = {"batch_size": 1, "q_length": 3, "kv_length": 3}

    def convert(mask):
        return CONVERSIONS[name](huggingface.make_mask(**sizes) if mask is None else mask) / 2

    torch.compiler.reset()
    mask = huggingface.make_mask(**sizes) if made == "outside" else None
    expected = masking_utils.eager_mask(**sizes) / 2
    assert torch.equal(torch.compile(convert, backend="aot_eager")(mask), expected)


def test_a_mask_that_leaves_compiled_code_has_its_values():
    sizes = {"batch_size": 1, "q_length": 3, "kv_length": 3}
    mask = torch.compile(lambda: huggingface.make_mask(**sizes), backend="aot_eager")()
    assert torch.equal(torch.asarray(mask, copy=True), masking_utils.eager_mask(**sizes))


def test_the_address_of_a_masks_placeholder_is_an_error():
    with pytest.raises(RuntimeError, match="data pointer"):
        torch.utils.dlpack.to_dlpack(huggingface.make_mask(batch_size=1, q_length=3, kv_length=3))


def recurrent_gemma():
    sizes = SMALL | {"block_types": ["attention", "recurrent"], "lru_width": 64, "head_dim": 16}
    model, batch = small(transformers.RecurrentGemmaConfig(**sizes), "cpu")
    for parameter in model.parameters():
        parameter.normal_(std=0.2)
    return model, batch


def test_a_model_that_reads_its_padding_gets_eagers_rows_from_a_kernel(results):
    model, batch = recurrent_gemma()
    with tuner.record(results / "shapes.csv"):
        actual = copy.deepcopy(model)(**batch).logits
    assert [row.problem.mask_shape for row in read_workload(results / "shapes.csv")] == ["b11k"]
    model.set_attn_implementation("eager")
    torch.testing.assert_close(actual, model(**batch).logits, atol=1e-4, rtol=1e-4)


def test_a_model_that_reads_its_padding_gets_eagers_gradients():
    (model, batch), gradients = recurrent_gemma(), []
    for implementation in ("tuner", "eager"):
        model.set_attn_implementation(implementation)
        with torch.enable_grad():
            loss = model(**batch, labels=batch["input_ids"]).loss
        gradients.append(torch.autograd.grad(loss, list(model.parameters())))
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("keywords", [{"gain": 3.0}, {"extra_scores": torch.arange(21.0)}])
def test_a_keyword_that_the_eager_function_reads_is_applied(keywords):
    with pytest.warns(RuntimeWarning, match=f"NewAttention passes `{next(iter(keywords))}`"):
        assert_as_eager(*new_model(**keywords))


def test_a_function_that_nothing_vouches_for_runs_as_it_is():
    model, batch = small(transformers.LlamaConfig(**SMALL, use_cache=False), "cpu")
    model.model.layers[0].self_attn = HotAttention(model.config)
    with pytest.warns(RuntimeWarning, match="HotAttention has its own function"):
        assert_as_eager(model, batch)


@pytest.mark.parametrize(
    "keywords",
    [{"routes": torch.ones(3)}, {"routes": {"top": [torch.ones(3)]}}, {"indices": torch.ones(3)}],
)
def test_an_unknown_tensor_is_refused(keywords):
    model, batch = new_model(**keywords)
    with pytest.raises(ValueError, match=f'`{next(iter(keywords))}`.*attn_implementation="eager"'):
        model(**batch)


def test_what_tokenizers_and_trainers_pass_is_no_obstacle():
    model, batch = small(transformers.LlamaConfig(**SMALL), "cpu")
    ids = batch["input_ids"]
    assert_as_eager(
        model, batch, token_type_ids=ids * 0, length=ids[:, 0], num_items_in_batch=torch.tensor(9)
    )


@pytest.mark.parametrize("asked_by", ["call", "config"])
def test_output_attentions_gives_eagers_weights(asked_by):
    model, batch = small(transformers.LlamaConfig(**SMALL), "cpu")
    model.set_attn_implementation("eager")
    expected = model(**batch, output_attentions=True).attentions
    model.config.output_attentions = asked_by == "config"
    model.set_attn_implementation("tuner")
    options = {"output_attentions": True} if asked_by == "call" else {}
    assert len(expected) == 2
    torch.testing.assert_close(model(**batch, **options).attentions, expected)


def test_asking_for_weights_does_not_change_what_a_boolean_mask_hides():
    model, batch = small(transformers.LlamaConfig(**SMALL), "cpu")
    inputs = batch["input_ids"], torch.ones(3, 1, 21, 21, dtype=torch.bool).tril()
    logits = [model(*inputs, output_attentions=asked).logits for asked in (True, False)]
    torch.testing.assert_close(*logits, atol=1e-4, rtol=0)


def test_output_attentions_is_refused_where_no_eager_function_is_known():
    rows = torch.ones(1, 1, 4, 8)
    with pytest.raises(ValueError, match=r'output_attentions.*"eager"'):
        huggingface.forward(torch.nn.Identity(), rows, rows, rows, None, output_attentions=True)


def test_a_decoders_layer_sees_all_under_a_bidirectional_mask():
    def bidirectional(mask):
        rows = torch.ones(3, 21, 1)
        return masking_utils.create_bidirectional_mask(model.config, rows, attention_mask=None)

    model, batch = new_model(bidirectional)
    assert_as_eager(model, batch)


def test_a_model_with_its_own_attention_says_so():
    config = AutoConfig.for_model("bloom", vocab_size=99, hidden_size=16, n_layer=1, n_head=2)
    with pytest.warns(RuntimeWarning, match="bloom.*run their own code"):
        AutoModel.from_config(config, attn_implementation="tuner")


def test_the_parts_of_a_composite_model_are_served_each_in_its_way(results):
    sizes = {"vocab_size": 99, "hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 1}
    sizes |= {"intermediate_size": 8, "initializer_range": 0.1}
    config = transformers.EncoderDecoderConfig.from_encoder_decoder_configs(
        transformers.MPNetConfig(**sizes), transformers.BertConfig(**sizes)
    )
    models = []
    for implementation in ("tuner", "eager"):
        torch.manual_seed(0)
        build = transformers.EncoderDecoderModel._from_config
        models.append(build(copy.deepcopy(config), attn_implementation=implementation).eval())
    ids = torch.arange(2, 26).view(2, 12)
    inputs = {"input_ids": ids, "attention_mask": ids % 12 > 3, "decoder_input_ids": ids[:, :5]}
    with tuner.record(results / "shapes.csv"):
        torch.testing.assert_close(*(m(**inputs).logits for m in models), atol=1e-4, rtol=1e-4)
    assert [row.problem.kv_len for row in read_workload(results / "shapes.csv")] == [5, 12]


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("padded", [False, True])
def test_a_model_that_drops_early_queries_builds_no_dense_mask(monkeypatch, results, cache, padded):
    layers = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
    sizes = {"vocab_size_per_layer_input": 99, "hidden_size_per_layer_input": 8}
    sizes |= {"global_head_dim": 64, "sliding_window": 8, "num_kv_shared_layers": 2}
    model, batch = small(AutoConfig.for_model("gemma4_text", **SMALL | layers | sizes), "cpu")
    batch = batch if padded else {name: tensor[:1] for name, tensor in batch.items()}

    def run():
        logits = generated_logits(model, batch, cache_implementation=cache)
        return logits, model(**batch, logits_to_keep=5).logits

    monkeypatch.setattr(LazyMask, "dense", lambda _: pytest.fail("a dense mask was built"))
    with tuner.record(results / "shapes.csv"):
        actual = run()
    problems = [row.problem for row in read_workload(results / "shapes.csv")]
    assert all(problem.mask == "none" or problem.mask_shape == "b11k" for problem in problems)
    model.set_attn_implementation("eager")
    torch.testing.assert_close(actual, run(), atol=5e-4, rtol=5e-4)


def test_a_mask_moves_to_another_device_as_a_band():
    padding = torch.tensor([[False, True, True]])
    mask = huggingface.make_mask(batch_size=1, q_length=3, kv_length=3, attention_mask=padding)
    moved = mask.to("meta", non_blocking=True)
    assert moved.pattern.causal and moved.pattern.visible.is_meta and mask.built is None


@pytest.mark.parametrize("padded", [False, True])
def test_a_layer_compiles_by_itself(padded):
    model, batch = small(transformers.LlamaConfig(**SMALL | {"num_hidden_layers": 1}), "cpu")
    batch = batch if padded else {"input_ids": batch["input_ids"]}
    expected = model(**batch, use_cache=False).logits
    model.model.layers[0].compile(fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(model(**batch, use_cache=False).logits, expected, atol=1e-4, rtol=0)


@pytest.mark.slow
def test_a_compiled_model_takes_static_caches_of_several_lengths():
    model, batch = small(transformers.LlamaConfig(**SMALL | {"num_hidden_layers": 1}), "cpu")
    prompts = [{"input_ids": batch["input_ids"][:1, :length]} for length in (5, 9)]
    options = {"max_new_tokens": 1, "cache_implementation": "static", "output_logits": True}

    def logits():
        model._cache = None
        return [
            model.generate(**p, **options, return_dict_in_generate=True).logits for p in prompts
        ]

    expected = logits()
    model.forward = torch.compile(model.forward, dynamic=True)
    torch.testing.assert_close(logits(), expected, atol=1e-4, rtol=0)


@pytest.mark.gpu
def test_generation_with_a_static_cache_compiles_itself_into_cuda_graphs():
    model, batch = small(transformers.LlamaConfig(**SMALL | {"num_hidden_layers": 1}), "cuda")
    options = GREEDY | {"disable_compile": False, "cache_implementation": "static"}
    result = model.generate(**batch, **options, output_logits=True, return_dict_in_generate=True)
    assert hasattr(model, "_compiled_call")
    model.set_attn_implementation("eager")
    expected = generated_logits(model, batch)
    torch.testing.assert_close(torch.stack(result.logits), expected, atol=1e-3, rtol=0)


def test_a_layer_that_reads_its_mask_compiles():
    model, batch = new_model(lambda mask: mask + torch.arange(21.0) / 5)
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(**batch).logits, model(**batch).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize("treat_mask", [lambda mask: mask, change_a_view])
def test_a_model_exports(treat_mask):
    model, batch = new_model(treat_mask)
    exported = torch.export.export(model, (), batch).module()
    torch.testing.assert_close(exported(**batch).logits, model(**batch).logits, atol=1e-4, rtol=0)


def test_an_old_transformers_is_refused(monkeypatch):
    monkeypatch.setattr(huggingface.models.transformers, "__version__", "5.3.0")
    with pytest.raises(ValueError, match=r"needs Transformers 5\.4 or later, and this is 5\.3\.0"):
        AutoModelForCausalLM.from_config(
            transformers.LlamaConfig(**SMALL), attn_implementation="tuner"
        )


@pytest.mark.network
def test_padding_leaves_a_pretrained_sentence_embedding_as_it_is():
    model, batch = pretrained(AutoModel, "sentence-transformers/all-mpnet-base-v2", "right", "cpu")
    length = batch["attention_mask"][1].sum()
    alone = model(batch["input_ids"][1:, :length])[0][0]
    torch.testing.assert_close(model(**batch)[0][1, :length], alone, atol=1e-4, rtol=0)
