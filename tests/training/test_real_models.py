"""Pretrained models against eager. They download about 800 MB from the Hugging Face Hub."""

import pytest
import torch
from support import compiled, reporting

transformers = pytest.importorskip("transformers")
safetensors = pytest.importorskip("safetensors")
pytestmark = pytest.mark.slow

SENTENCES = ["The tide turned before dawn.", "Two boats came home with empty nets and torn sails."]


def loss_and_gradients(model, loss_of):
    model.zero_grad()
    torch.manual_seed(0)  # Dropout is on.
    (loss := loss_of()).backward()
    return loss.detach(), {n: p.grad for n, p in model.named_parameters() if p.grad is not None}


def check_a_step(model, loss_of, tol):
    """Require eager's loss, and each gradient within `tol` of eager's, relative to its norm."""
    model.train()
    want, wanted = loss_and_gradients(model, lambda: loss_of(model))
    with reporting() as report:
        got, gradients = loss_and_gradients(model, lambda: loss_of(compiled(model)))
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-5)
    assert gradients.keys() == wanted.keys()
    # A gradient that is zero in exact arithmetic, like that of the keys' bias, is only noise.
    noise = 1e-6 * max(gradient.norm() for gradient in wanted.values())
    for name, gradient in wanted.items():
        assert (gradients[name] - gradient).norm() <= tol * gradient.norm() + noise, name
    assert {kernel.phase for kernel in report().kernels} == {"forward", "backward"}


def tokenised(name, texts):
    return transformers.AutoTokenizer.from_pretrained(name)(
        texts, padding=True, return_tensors="pt"
    )


def test_an_encoder():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name)
    batch = tokenised(name, SENTENCES)
    check_a_step(model, lambda run: run(**batch, labels=torch.tensor([0, 1])).loss, tol=1e-3)


def test_an_encoder_decoder():
    name = "google-t5/t5-small"
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(name)
    batch, targets = tokenised(name, SENTENCES), tokenised(name, ["Die Flut kam.", "Zwei Boote."])
    labels = targets.input_ids.masked_fill(targets.attention_mask == 0, -100)
    check_a_step(model, lambda run: run(**batch, labels=labels).loss, tol=1e-3)


def test_a_convolutional_network():
    model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    images, labels = torch.randn(4, 3, 64, 64), torch.tensor([1, 20, 300, 999])
    # Rounding flips a few ReLUs, which puts eager's own gradients up to 3% from float64's.
    check_a_step(model, lambda run: run(images, labels=labels).loss, tol=6e-2)


def test_the_trainer_example_has_eagers_losses_and_checkpoint_keys(tmp_path):
    from finetune_distilgpt2 import finetune

    def run(compiled):
        trainer = finetune(str(output := tmp_path / str(compiled)), 3, 2, compiled)
        steps = [entry for entry in trainer.state.log_history if "loss" in entry]
        weights = output / "checkpoint-3" / "model.safetensors"
        with safetensors.safe_open(weights, "pt") as checkpoint:
            keys = sorted(checkpoint.keys())
        weights.unlink()  # pytest would keep its 330 MB.
        return torch.tensor([[step["loss"], step["grad_norm"]] for step in steps]), keys

    with reporting() as report:
        got, keys = run(compiled=True)
    want, eagers_keys = run(compiled=False)
    assert got.shape == (3, 2)
    torch.testing.assert_close(got, want, rtol=1e-3, atol=0)
    assert keys == eagers_keys
    assert {kernel.phase for kernel in report().kernels} == {"forward", "backward"}
    assert not [op for op in report().eager_ops if "failed to build" in op.reason]
