"""`install()` and `tune run --flash-attn`, in processes of their own."""

import subprocess
import sys

import pytest

IMPORTS = """
import importlib.metadata, importlib.util
import torch
import flash_attn.bert_padding
from flash_attn import flash_attn_func
from flash_attn.flash_attn_interface import _get_block_size_n, flash_attn_varlen_func
from flash_attn.layers.rotary import apply_rotary_emb

assert importlib.util.find_spec("flash_attn") and not importlib.util.find_spec("flash_attn.cute")
assert importlib.metadata.version("flash-attn") == flash_attn.__version__ == "2.8.3"
rows = torch.ones(1, 5, 2, 64)
assert torch.allclose(flash_attn_func(rows, rows, rows), rows)
"""
MISTRAL = """
import sys, torch, tuner.flash_attn
if sys.argv[2] == "late":
    import transformers.modeling_utils
    assert not transformers.utils.is_flash_attn_2_available()
assert tuner.flash_attn.install() and tuner.flash_attn.install()
from transformers import AutoModelForCausalLM, MistralConfig
from transformers.utils import is_flash_attn_greater_or_equal

assert is_flash_attn_greater_or_equal("2.6")
torch.manual_seed(0)
config = MistralConfig(
    vocab_size=99, hidden_size=64, intermediate_size=32, num_hidden_layers=1, head_dim=64,
    num_attention_heads=4, num_key_value_heads=2, sliding_window=5, initializer_range=0.1,
)
model = AutoModelForCausalLM.from_config(config, attn_implementation="flash_attention_2")
model.to(sys.argv[1])
tokens = torch.randint(3, 99, (2, 12), device=sys.argv[1])
tokens[1, :4] = 0

def logits():
    return torch.stack(model.generate(
        tokens, attention_mask=tokens != 0, max_new_tokens=3, pad_token_id=0,
        output_logits=True, return_dict_in_generate=True,
    ).logits)

with tuner.watch() as watched:
    ours = logits()
assert sum(row.calls for row in watched.rows) == 3
model.set_attn_implementation("sdpa")
torch.testing.assert_close(ours, logits(), atol=1e-4, rtol=0)
"""


def python(*arguments):
    ended = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
    return ended


def test_a_script_that_imports_flash_attn_runs_unedited(tmp_path):
    (script := tmp_path / "script.py").write_text(IMPORTS)
    assert "b1 h2 q5 k5 d64" in python("-m", "tuner", "run", "--flash-attn", script).stderr


def test_a_real_package_is_left_in_place(tmp_path):
    (tmp_path / "flash_attn.py").write_text("origin = 'theirs'")
    (script := tmp_path / "script.py").write_text("import flash_attn; print(flash_attn.origin)")
    ended = python("-m", "tuner", "run", "--flash-attn", script)
    assert (ended.stdout, "changes nothing" in ended.stderr) == ("theirs\n", True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("device", "when"),
    [("cpu", "early"), ("cpu", "late"), pytest.param("cuda", "early", marks=pytest.mark.gpu)],
)
def test_transformers_takes_it_for_flash_attention_2(device, when):
    python("-c", MISTRAL, device, when)
