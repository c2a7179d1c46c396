"""The usual Ascend job: Qwen3 with LoRA, bf16 weights, checkpointing and padded labels."""

import copy

import pytest
import torch
from support import reporting

LENGTHS = range(9, 49, 2)


def lora_model():
    peft, transformers = map(pytest.importorskip, ("peft", "transformers"))
    sizes = {"vocab_size": 256, "hidden_size": 64, "intermediate_size": 128, "head_dim": 32}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.Qwen3Config(num_hidden_layers=2, use_cache=False, **sizes, **heads)
    # torch_npu's own attention fixes the length while Dynamo traces, for any backend.
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    model = model.to("npu", torch.bfloat16)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    lora = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj", "down_proj"])
    return peft.get_peft_model(model, lora).train()


def batch(length):
    """The second row is padded, and neither row's prompt is learnt."""
    tokens, mask = torch.randint(16, (2, length)), torch.ones(2, length, dtype=torch.long)
    mask[1, -3:] = 0
    labels = tokens.masked_fill(mask == 0, -100)
    labels[:, :3] = -100
    return {"input_ids": tokens.npu(), "attention_mask": mask.npu(), "labels": labels.npu()}


def losses_of(model, batches):
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-2)
    for inputs in batches:
        optimizer.zero_grad()
        loss = model(**inputs).loss
        loss.backward()
        yield (
            loss.item(),
            torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad]),
        )
        optimizer.step()


@pytest.mark.slow
def test_twenty_lengths_train_as_in_eager_with_few_graphs(monkeypatch):
    # Or, with Hugging Face's `kernels` installed, Dynamo leaves checkpointed layers in eager.
    setting = "skip_fwd_side_effects_in_bwd_under_checkpoint"
    monkeypatch.setattr(torch._dynamo.config, setting, True, raising=False)
    model, batches = lora_model(), [batch(length) for length in LENGTHS]
    want = list(losses_of(copy.deepcopy(model), batches))
    model.compile(backend="ascend", options={"strict": True})
    stats, got, graphs = torch._dynamo.utils.counters["stats"], [], []
    before = stats["unique_graphs"]
    with reporting() as report:
        for step in losses_of(model, batches):
            got.append(step)
            graphs.append(stats["unique_graphs"] - before)
    print(f"graphs after each step: {graphs}; losses {got[0][0]:.3f} to {got[-1][0]:.3f}")
    assert [loss for loss, _ in got] == pytest.approx([loss for loss, _ in want], rel=1e-2)
    for (_, ours), (_, eager) in zip(got[:2], want):  # One static graph's, and one dynamic's.
        assert (ours - eager).norm() < 0.05 * eager.norm()
    assert got[-1][0] < got[0][0] and graphs[-1] == graphs[1] <= 12
    assert {"aten.silu", "aten.silu_backward"} <= {op for own in report().kernels for op in own.ops}
