"""transformers' own masks reach the fused operator in the mode that eager uses, or a better."""

import pytest
import torch
import transformers
from attention_support import fused_calls, padding, seen
from device_support import simulated_only
from support import assert_same, compiled

pytestmark = [simulated_only, pytest.mark.slow]
DENSE, CAUSAL, PACKED, BAND = 0, 2, 3, 4
SIZES = {
    "hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2,
    "head_dim": 16, "num_hidden_layers": 2, "vocab_size": 128, "use_cache": False,
}  # fmt: skip
WINDOWS = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
WRITTEN_OUT = {"attn_implementation": "eager"}


def inputs(kind, length):
    if kind in ("left", "right", "none"):
        return {"attention_mask": padding(2, length, kind)[:, 0, 0].long()}
    period = {"packed": 5, "not packed": length, "bare": None}[kind]
    return {"position_ids": (torch.arange(length) % period).repeat(2, 1).npu()} if period else {}


@pytest.mark.parametrize(
    ("family", "settings", "key_heads", "modes"),
    [
        ("qwen3", {}, 2, {"left": [DENSE, DENSE], "none": [CAUSAL, CAUSAL]}),
        ("llama", {}, 2, {"packed": [PACKED, PACKED], "not packed": [CAUSAL, CAUSAL]}),
        ("gemma3_text", WINDOWS, 2, {"right": [DENSE, DENSE], "none": [BAND, CAUSAL]}),
        ("llama", WRITTEN_OUT, 2, {"bare": [CAUSAL, CAUSAL]}),
        ("gpt2", WRITTEN_OUT, 4, {"left": [DENSE, DENSE]}),
    ],
)
def test_checkpointed_layers(family, settings, key_heads, modes):
    config = transformers.AutoConfig.for_model(family, **SIZES | settings)
    model = transformers.AutoModel.from_config(config).npu().train()
    model.gradient_checkpointing_enable()

    def fn(model, ids, others):
        return model(input_ids=ids, **others).last_hidden_state

    run = compiled(fn, verify="off", tune=False)
    for kind, wanted in modes.items():
        args = model, torch.randint(128, (2, 11)).npu(), inputs(kind, 11)
        with fused_calls() as calls:
            got = seen(run, *args)
        assert_same(got, seen(fn, *args), tol=1e-4)
        assert [call.sparse_mode for call in calls[:2]] == wanted
        layout = "TND" if kind == "packed" else "BSND"
        assert {(call.input_layout, call.key.size(-2)) for call in calls} == {(layout, key_heads)}
