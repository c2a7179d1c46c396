"""Fine-tuning as people write it: transformers' defaults, and one line added."""

import contextlib

import pytest
import torch
from device_support import simulated_only
from recipe_support import (
    hf,
    language_model,
    one_step,
    padded_batch,
    with_checkpointing,
    with_lora,
)
from support import assert_same, reporting
from training_support import fused_operators, graph_count

from torch_ascend_backend.simulator import record_launches

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")
LENGTHS = (33, 48, 21, 64, 57, 19, 40, 72, 29, 51, 36, 60)  # More than Dynamo's eight graphs.


@pytest.mark.slow
@simulated_only
def test_checkpointed_layers_need_under_half_of_eagers_launches():
    def second_step(prepare):
        model = with_checkpointing(language_model(num_hidden_layers=2).npu())
        prepare(model)
        one_step(model, batch)
        with record_launches() as launches:
            return one_step(model, batch), len(launches)

    batch = padded_batch(16, device="npu")
    got, ours = second_step(lambda model: model.compile(backend="ascend"))
    want, eager = second_step(lambda model: None)
    assert_same(got, want, tol=1e-4)
    assert 0 < ours < 0.5 * eager


def train(model, side, folder, lengths=LENGTHS, **settings):
    """Each step's loss and gradient norm."""
    arguments = hf.TrainingArguments(
        folder,
        bf16=True,
        learning_rate=1e-3,
        num_train_epochs=1,
        per_device_train_batch_size=1,
        logging_steps=1,
        save_strategy="no",
        remove_unused_columns=False,
        dataloader_pin_memory=False,
        disable_tqdm=True,
        **settings,
    )
    batches = [padded_batch(length, side) for length in lengths]
    trainer = hf.Trainer(model, arguments, lambda rows: rows[0], batches)
    trainer.train()
    rows = [row for row in trainer.state.log_history if "loss" in row]
    return torch.tensor([(row["loss"], row["grad_norm"]) for row in rows])


CHECKPOINTED = {"gradient_checkpointing": True}
RECIPES = {
    "qwen3, LoRA with dropout, accumulation": (
        lambda: with_lora(language_model("qwen3", torch.bfloat16), lora_dropout=0.1),
        "right",
        CHECKPOINTED | {"gradient_accumulation_steps": 2},
    ),
    "qwen3, every weight": (lambda: language_model("qwen3", torch.bfloat16), "none", CHECKPOINTED),
    "llama, fp32 weights": (lambda: language_model("llama"), "right", {}),
    "gemma3, a sliding window": (
        lambda: with_lora(language_model("gemma3_text", torch.bfloat16, sliding_window=8)),
        "left",
        CHECKPOINTED,
    ),
    "gpt2, dropout in attention": (
        lambda: language_model("gpt2", torch.bfloat16),
        "right",
        CHECKPOINTED,
    ),
}


def test_a_short_recipe_follows_eager(tmp_path):
    """Trainer, LoRA, checkpointing, padding and bf16, at the one length that keeps it quick."""

    def make():
        return with_lora(language_model("qwen3", torch.bfloat16))

    settings = {"lengths": [12] * 3, **CHECKPOINTED}
    model = make()
    model.compile(backend="ascend", options={"strict": True})
    with reporting() as report:
        got = train(model, "right", tmp_path, **settings)
    torch.testing.assert_close(got, train(make(), "right", tmp_path, **settings), rtol=0.03, atol=0)
    assert {kernel.phase for kernel in report().kernels} == {"forward", "backward"}


@pytest.mark.slow
@pytest.mark.parametrize("name", RECIPES)
def test_trainer_follows_eager_at_twelve_lengths_with_two_graphs(name, tmp_path):
    make, side, settings = RECIPES[name]
    model, start = make(), graph_count()
    model.compile(backend="ascend")
    with reporting() as report:
        got = train(model, side, tmp_path, **settings)
    assert graph_count() - start == 2
    torch.testing.assert_close(got, train(make(), side, tmp_path, **settings), rtol=0.03, atol=0)
    assert {kernel.phase for kernel in report().kernels} == {"forward", "backward"}


@pytest.mark.slow
def test_rollouts_and_updates_of_one_model_are_all_compiled():
    """As docs/training.md gives it. Each round has its own batch size and length."""

    def rounds(model, watch):
        for rows, length in (2, 5), (3, 8), (4, 7):
            prompts = padded_batch(length, "left", rows, "npu")
            del prompts["labels"]
            steps = {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": True}
            torch.manual_seed(rows)
            with watch():
                made = model.eval().generate(
                    **prompts, **steps, return_dict_in_generate=True, output_logits=True
                )
            tokens = made.sequences
            batch = {"input_ids": tokens, "attention_mask": (tokens != 0).long(), "labels": tokens}
            with watch(), torch.no_grad(), model.disable_adapter():
                reference = model(**batch, use_cache=False).loss
            with watch():
                step = one_step(model.train(), batch)
            yield step | {"rollout": [x.cpu() for x in (tokens, *made.logits, reference)]}

    @contextlib.contextmanager
    def requiring_kernels():
        with reporting() as report:
            yield
        assert "silu" in fused_operators(report())

    model, twin = (with_checkpointing(with_lora(language_model())).npu() for _ in range(2))
    model.get_base_model().compile(backend="ascend", dynamic=True)
    start = graph_count()
    for got, want in zip(rounds(model, requiring_kernels), rounds(twin, contextlib.nullcontext)):
        assert_same(got, want, tol=1e-3)
    assert graph_count() - start == 4  # The prompt, a next token, the reference and the update.


@pytest.mark.slow
def test_the_demo_follows_eager(capfd):
    import demo

    assert demo.main(["--model", "untrained", "--steps", "4"]) == 0
    shown = capfd.readouterr()
    assert "compiling LlamaForCausalLM in 2 blocks" in shown.err
    assert "Warning: ascend backend" not in shown.err
    assert "largest gap between the losses" in shown.out
