"""A fixed sample of the sweep, with an architecture for each way in which one can go wrong."""

import pytest
from click.testing import CliRunner
from transformers import AttentionInterface, AttentionMaskInterface, masking_utils
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

from scripts.sweep_transformers import Outcome, Reference, examine, main
from tuner.runtime import huggingface

pytestmark = pytest.mark.slow

SERVED = {
    "llama": "the usual decoder",
    "bert": "the usual encoder",
    "gemma2": "soft caps",
    "gpt_oss": "sinks for each head",
    "inkling2_text": "sinks for each query, and a bias",
    "longt5": "its own attention beside the interface",
    "switch_transformers": "a bias, and no claim to support sdpa",
    "deepseek_v32": "selected keys",
    "doge": "computes with its mask",
    "splinter": "no is_causal",
    "aimv2_text_model": "causal, with is_causal off",
    "bridgetower": "bidirectional, with is_causal on",
    "falcon": "does not pass output_attentions down",
    "llava": "a composite",
    "llama4_vision_model": "passes None for a scale that its eager function requires",
    "siglip2": "inputs in a layout of its own",
    "blt": "pools rows of padding into patches",
    "diffusion_gemma": "attends to rows of padding",
    "pe_audio": "pools a row of padding of another package's model",
    "recurrent_gemma": "convolves rows of padding",
}
OWN_CODE = {
    "bloom": "adds the mask to its scores",
    "mpnet": "likewise, in an encoder",
    "gpt_neo": "looks its attention class up by name",
    "flava_multimodal_model": "needs None where nothing is hidden",
}
REFUSED = {
    "minimax_m3_vl_text": "passes an unknown tensor",
    "nemotron_asr_streaming_encoder": "takes an additive mask for a boolean one",
}
SAMPLE = dict.fromkeys(SERVED, Outcome.SERVED) | dict.fromkeys(OWN_CODE, Outcome.OWN_CODE)
SAMPLE |= dict.fromkeys(REFUSED, Outcome.REFUSED) | {"layoutlmv2": Outcome.NOT_BUILDABLE}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("architecture", SAMPLE)
def test_an_architecture_gives_eagers_result_or_is_refused(architecture):
    if architecture not in CONFIG_MAPPING_NAMES:
        pytest.skip("the installed Transformers lacks it")
    finding = examine(architecture)
    assert finding.outcome is SAMPLE[architecture], finding.detail


def without_sinks(*arguments, s_aux=None, **keywords):
    return huggingface.forward(*arguments, **keywords)


def without_weights(*arguments, **keywords):
    return huggingface.forward(*arguments, **keywords)[0], None


def without_padding(*, attention_mask=None, **arguments):
    return huggingface.make_mask(**arguments)


@pytest.mark.parametrize(
    ("architecture", "function", "make_mask", "use"),
    [
        ("bloom", huggingface.forward, masking_utils.sdpa_mask, "unpadded prompt"),
        ("gpt_oss", without_sinks, huggingface.make_mask, "unpadded prompt"),
        ("llama", huggingface.forward, without_padding, "left-padded prompt"),
        ("llama", without_weights, huggingface.make_mask, "weights"),
    ],
)
def test_the_sweep_finds_a_faulty_implementation(
    monkeypatch, architecture, function, make_mask, use
):
    monkeypatch.setitem(AttentionInterface._global_mapping, "faulty", function)
    monkeypatch.setitem(AttentionMaskInterface._global_mapping, "faulty", make_mask)
    finding = Reference.build(architecture, gain=1).judge("faulty")
    assert (finding.outcome, finding.detail) == (Outcome.WRONG, f"{use}: differs from eager")


def test_the_sweep_finds_a_model_that_reads_its_padding_and_is_not_listed(monkeypatch):
    monkeypatch.setattr(huggingface.models, "_READ_PADDING", ())
    finding = examine("recurrent_gemma")
    assert finding.detail == "left-padded prompt: differs from eager"


def test_weights_that_hide_attention_prove_nothing():
    assert Reference.build("llama", gain=0.01).judge().outcome is Outcome.NOT_BUILDABLE


def test_an_unknown_architecture_is_an_error():
    result = CliRunner().invoke(main, ["lama"])
    assert result.exit_code == 2
    assert "no architecture lama" in result.output
