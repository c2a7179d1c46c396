"""Clipping and the step of Adam or SGD are one graph, whatever a schedule changes."""

import warnings
from functools import partial

import pytest
import torch
from optimizer_support import TRACES_SCHEDULED_STEPS, check_update, tables_in, update
from support import compiled, reporting
from torch.optim import SGD, Adam, AdamW
from torch.optim.lr_scheduler import OneCycleLR

from torch_ascend_backend._update.update import Update
from torch_ascend_backend.fx_passes.graph.context import Options

slow = partial(pytest.param, marks=pytest.mark.slow)


def steps_in(report):
    return [kernel.name for kernel in report.kernels if "_step_each" in kernel.name]


def in_two_groups(weights):
    return AdamW([{"params": weights[:7]}, {"params": weights[7:], "weight_decay": 0.0}], lr=0.1)


@pytest.mark.parametrize(
    "make",
    [
        partial(AdamW, lr=0.1),
        slow(partial(AdamW, lr=0.1, foreach=True, betas=(0.0, 0.5))),
        partial(AdamW, lr=0.1, fused=True, maximize=True),
        slow(partial(Adam, lr=0.1, amsgrad=True, weight_decay=0.2, eps=0.01)),
        slow(lambda weights: AdamW(weights, lr=torch.tensor(0.1))),
        partial(SGD, lr=0.1, momentum=0.9, weight_decay=0.1),
        slow(partial(SGD, lr=0.1, maximize=True)),
        slow(partial(SGD, lr=0.1, momentum=0.9, dampening=0.5)),
        partial(SGD, lr=0.1, momentum=0.9, nesterov=True),
    ],
)
def test_one_kernel_clips_and_steps_every_tensor(make):
    report = check_update(make)
    (name,) = steps_in(report)
    assert not report.eager_ops, str(report)
    assert "clip" in name or not TRACES_SCHEDULED_STEPS


@pytest.mark.slow
def test_each_type_has_one_kernel_whatever_its_groups():
    assert len(steps_in(check_update(in_two_groups, types=[torch.bfloat16, torch.float32]))) == 2


@pytest.mark.slow
def test_a_schedule_of_the_betas_needs_no_new_graph():
    check_update(AdamW, schedule=partial(OneCycleLR, max_lr=0.1, total_steps=6), steps=4)


@pytest.mark.slow
def test_a_weight_without_a_gradient_keeps_its_own_count_of_steps():
    frozen = {(0, 2), (1, 2), *((number, 5) for number in range(4))}
    assert len(steps_in(check_update(partial(AdamW, lr=0.1), frozen=frozen, steps=4))) == 1


@pytest.mark.slow
@pytest.mark.parametrize("disabled", ["many_tensors", "fuse"])
def test_with_a_pass_disabled(disabled):
    assert not steps_in(check_update(partial(AdamW, lr=0.1), options={"disable": [disabled]}))


@pytest.mark.parametrize("scheduler_first", [False, True])
def test_an_optimizer_is_served_without_tracing(scheduler_first):
    weight = torch.ones(3, requires_grad=True)
    optimizer = SGD([weight], lr=0.5)
    seen = []
    optimizer.register_step_post_hook(lambda *_: seen.append(weight[0].item()))
    halving = partial(torch.optim.lr_scheduler.ExponentialLR, optimizer, 0.5)
    schedule = halving() if scheduler_first else None
    served = Update(Options(strict=True))
    assert served.serve(optimizer) and not served.serve(torch.optim.RMSprop([weight]))
    schedule = schedule or halving()

    def closure():
        weight.grad = torch.tensor([3.0, 4.0, 0.0])
        return served.clip_grad_norm_(iter([weight]), 1.0)

    with reporting() as report, warnings.catch_warnings():
        warnings.simplefilter("error")
        for _ in range(2):
            assert optimizer.step(closure) == 5
            schedule.step()
    assert seen == pytest.approx([0.7, 0.55]) and len(report().kernels) == 6


def test_other_backends_see_the_step_that_torch_wrote():
    targets = set()

    def backend(module, inputs):
        targets.update(str(node.target) for node in module.graph.nodes)
        return module

    compiled(abs)  # Makes the registrations.
    update(partial(SGD, lr=0.1), lambda step: torch.compile(step, backend=backend), steps=1)
    assert "add_" in targets and not any("ascend" in target for target in targets)


@pytest.mark.slow
def test_closures_and_hooks_run():
    weight, seen = torch.ones(3, requires_grad=True), []
    optimizer = SGD([weight], lr=0.25)
    optimizer.register_step_post_hook(lambda *_: seen.append(weight.detach().clone()))

    def closure():
        optimizer.zero_grad()
        (loss := weight.square().sum()).backward()
        return loss

    step = compiled(optimizer.step)
    assert step(closure).item() == 3
    step()
    assert [x.tolist() for x in seen] == [[0.5] * 3, [0.0] * 3]


@pytest.mark.slow
def test_trainer_with_the_lines_from_the_manual(tmp_path):
    hf = pytest.importorskip("transformers")

    class CompiledUpdate(hf.TrainerCallback):
        def on_train_begin(self, args, state, control, optimizer, **_):
            inner = optimizer.optimizer
            inner.step = torch.compile(inner.step, backend="ascend")

    def train(is_compiled):
        torch.manual_seed(0)
        sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
        model = hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=32, num_hidden_layers=1, **sizes))
        rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(32, (8, 6))]
        settings = {"max_steps": 4, "warmup_steps": 1, "learning_rate": 0.01, "weight_decay": 0.1}
        quiet = {"report_to": [], "save_strategy": "no", "disable_tqdm": True, "use_cpu": True}
        args = hf.TrainingArguments(tmp_path, **settings, **quiet)
        trainer = hf.Trainer(model, args, train_dataset=rows)
        if is_compiled:
            trainer.add_callback(CompiledUpdate)
            clip = torch.compile(trainer.accelerator.clip_grad_norm_, backend="ascend")
            trainer.accelerator.clip_grad_norm_ = lambda weights, *rest: clip(list(weights), *rest)
        trainer.train()
        return model.state_dict()

    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()
    with reporting() as report:
        got = train(True)
    torch.testing.assert_close(got, train(False), rtol=1e-4, atol=1e-4)
    assert len(steps_in(report())) == 4
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 2
    assert tables_in(report()).count(["aten.linalg_vector_norm"]) == 4


@pytest.mark.slow
def test_a_schedule_of_the_momentum_needs_no_new_graph():
    schedule = partial(OneCycleLR, max_lr=0.1, total_steps=6)
    check_update(partial(SGD, momentum=0.9), schedule=schedule, copies=1)


@pytest.mark.slow
def test_sharded_weights(tmp_path):
    from torch.distributed.fsdp import fully_shard

    def train(wrap):
        torch.manual_seed(0)
        model = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(3)))
        fully_shard(model, mesh=torch.distributed.init_device_mesh("cpu", (1,)))
        optimizer = AdamW(model.parameters(), lr=0.1)
        step = wrap(optimizer.step)
        for x in torch.randn(2, 3, 4):
            optimizer.zero_grad()
            model(x).square().sum().backward()
            step()
        return [weight.full_tensor() for weight in model.parameters()]

    store = torch.distributed.FileStore(str(tmp_path / "store"), 1)
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        with reporting() as report:
            got = train(compiled)
        torch.testing.assert_close(got, train(lambda step: step))
    finally:
        torch.distributed.destroy_process_group()
    assert tables_in(report()), str(report())
