"""Training as people do it, compared with eager over several steps."""

import copy
import functools
import io

import pytest
import torch
import torch.nn.functional as F
from support import compiled
from torch import nn
from torch.utils import checkpoint
from training_support import (
    WIDTH,
    Block,
    LanguageModel,
    batches,
    compare,
    fused_operators,
    graph_count,
    plain_training,
    sgd,
    train,
)

slow = pytest.mark.slow


def test_the_common_operators_of_a_step_run_in_kernels():
    fused = fused_operators(compare(plain_training, LanguageModel(), fullgraph=True))
    assert {"native_layer_norm", "native_layer_norm_backward", "gelu", "gelu_backward"} <= fused
    assert {"_softmax", "_log_softmax", "nll_loss_forward", "nll_loss_backward"} <= fused


def test_bf16_autocast():
    def script(model, prepare):
        return train(model, torch.autocast("cpu", torch.bfloat16)(prepare(model)))

    compare(script, LanguageModel(), tol=1e-2)


@slow
def test_bf16_weights():
    compare(plain_training, LanguageModel().bfloat16())


def test_fp16_autocast_skips_the_steps_that_overflow_in_eager():
    def script(model, prepare):
        run, optimizer, losses = prepare(model), sgd(model), []
        # Two steps overflow by a wide margin, and the rest are far from it.
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**40, backoff_factor=2.0**-15)
        for batch in batches([(3, 7)] * 5):
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16):
                losses.append(run(*batch))
            scaler.scale(losses[-1]).backward()
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == 2.0**10
        return losses

    compare(script, LanguageModel(), tol=2e-3)


def test_the_same_seed_gives_the_same_dropout():
    compare(plain_training, LanguageModel(dropout=0.3))


def save_matmuls(context, operator, *args, **kwargs):
    policy = checkpoint.CheckpointPolicy
    is_matmul = operator in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default)
    return policy.MUST_SAVE if is_matmul else policy.PREFER_RECOMPUTE


SELECTIVE = functools.partial(checkpoint.create_selective_checkpoint_contexts, save_matmuls)


@pytest.mark.parametrize(
    "dropout, settings",
    [
        pytest.param(0.3, {"use_reentrant": False}, id="dropout"),
        pytest.param(0.0, {"use_reentrant": False}, id="plain", marks=slow),
        pytest.param(0.3, {"use_reentrant": True}, id="reentrant", marks=slow),
        pytest.param(
            0.0, {"use_reentrant": False, "context_fn": SELECTIVE}, id="selective", marks=slow
        ),
    ],
)
def test_checkpointing_inside_the_compiled_model(dropout, settings):
    def call_block(block, x):
        return checkpoint.checkpoint(block, x, **settings)

    model = LanguageModel(dropout=dropout, call_block=call_block)
    report = compare(plain_training, model, fullgraph=True)
    recomputed = [op for k in report.kernels if k.phase == "backward" for op in k.ops]
    assert "aten.gelu" in recomputed


@pytest.mark.parametrize("reentrant", [False, pytest.param(True, marks=slow)])
def test_checkpointing_around_compiled_blocks(reentrant):
    def script(model, prepare):
        run_block = prepare(Block.forward)
        model.call_block = functools.partial(
            checkpoint.checkpoint, run_block, use_reentrant=reentrant
        )
        return train(model, model)

    compare(script, LanguageModel(layers=2, dropout=0.3))


def test_gradient_accumulation_and_clipping():
    def script(model, prepare):
        run, optimizer, norms = prepare(model), sgd(model), []
        for step in range(3):
            optimizer.zero_grad(set_to_none=False)
            for batch in batches(seed=step):
                (run(*batch) / 3).backward()
            norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.1))
            optimizer.step()
        assert min(norms) > 0.1
        return norms

    compare(script, LanguageModel())


def test_retained_graphs_and_two_forwards_before_a_backward():
    def script(model, prepare):
        run = prepare(model)
        losses = train(model, run)
        first, second, _ = (run(*batch) for batch in batches(seed=1))
        first.backward(retain_graph=True)
        (first * second).backward()
        return losses, first, second

    compare(script, LanguageModel())


def test_tied_weights_and_weights_frozen_for_a_while():
    def script(model, prepare):
        run = prepare(model)
        model.blocks.requires_grad_(False)
        losses = train(model, run)
        assert all(parameter.grad is None for parameter in model.blocks.parameters())
        model.blocks[0].mlp_norm.requires_grad_(True)
        return losses + train(model, run)

    model = LanguageModel()
    model.head.weight = model.embedding.weight
    compare(script, model)


def small_network():
    return nn.Sequential(nn.Linear(6, WIDTH), nn.Tanh(), nn.Linear(WIDTH, 3), nn.Softplus())


def regress(model, run):
    return train(model, lambda x: run(x).square().mean(), torch.randn(3, 1, 5, 6).unbind())


@pytest.mark.parametrize(
    "kind, settings",
    [
        (torch.optim.AdamW, {}),
        (torch.optim.AdamW, {"foreach": True}),
        (torch.optim.SGD, {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
        pytest.param(torch.optim.Adam, {"amsgrad": True, "weight_decay": 0.1}, marks=slow),
        pytest.param(torch.optim.RMSprop, {"centered": True, "momentum": 0.5}, marks=slow),
    ],
    ids=["adamw", "adamw foreach", "sgd", "amsgrad", "rmsprop"],
)
def test_a_compiled_optimizer_step_under_a_schedule(kind, settings):
    def script(model, prepare):
        # A rate that changes has to be a tensor, and eager's `foreach` takes no tensor.
        rate, decay = (0.02, 1.0) if "foreach" in settings else (torch.tensor(0.02), 0.7)
        optimizer = kind(model.parameters(), lr=rate, **settings)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, decay)
        step, counts = prepare(lambda: optimizer.step()), []
        for x in torch.randn(5, 4, 6):
            optimizer.zero_grad()
            model(x).square().mean().backward()
            step()
            schedule.step()
            counts.append(graph_count())
        assert counts[-1] == counts[1]
        state = optimizer.state_dict()["state"].values()
        return [entries[name] for entries in state for name in sorted(entries)]

    compare(script, small_network(), phases=["forward"])


def test_module_tensor_and_parameter_hooks():
    def script(model, prepare):
        seen = []

        def double_and_clamp_gradient(module, inputs, output):
            output.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
            return output * 2

        model[0].register_forward_pre_hook(lambda module, inputs: inputs[0] - 1)
        model[1].register_forward_hook(double_and_clamp_gradient)
        model[2].register_forward_hook(lambda module, inputs, output: seen.append(output.detach()))
        model[0].weight.register_hook(lambda gradient: gradient * 0.5)
        model[2].bias.register_post_accumulate_grad_hook(lambda p: seen.append(p.grad.clone()))
        losses = regress(model, prepare(model))
        assert len(seen) == 6
        return losses, seen

    compare(script, small_network())


def test_a_module_backward_hook_sees_eagers_gradients():
    def script(model, prepare):
        seen = []
        model[2].register_full_backward_hook(lambda module, into, out: seen.append((into, out)))
        # Dynamo calls a module with this hook in eager, and compiles what is around it.
        losses = regress(model, prepare(lambda x: model[2](model[0](x).tanh()).sigmoid()))
        assert len(seen) == 3
        return losses, seen

    compare(script, small_network())


class RoundWithSurrogateGradient(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return (x * 4).round() / 4

    @staticmethod
    def backward(context, upstream):
        return upstream / (1 + context.saved_tensors[0].abs())


def test_a_custom_autograd_function_keeps_its_own_backward():
    def script(model, prepare):
        return regress(model, prepare(lambda x: RoundWithSurrogateGradient.apply(model(x))))

    assert {"round", "abs"} <= fused_operators(compare(script, small_network(), fullgraph=True))


@pytest.mark.parametrize(
    "layout", [torch.channels_last, pytest.param(torch.contiguous_format, marks=slow)], ids=str
)
def test_batch_norm_keeps_its_statistics_and_the_memory_format(layout):
    def script(model, prepare):
        run = prepare(model)
        images = [x.contiguous(memory_format=layout) for x in torch.randn(4, 2, 3, 8, 8)]
        losses = train(model, lambda x: (run(x) - 1).square().mean(), [(x,) for x in images[1:]])
        model.eval()
        with torch.no_grad():
            features = run(images[0])
        assert model[1].num_batches_tracked == 3
        return losses, features, features.stride(), model[0].weight.grad.stride()

    layers = nn.Conv2d(3, 8, 3, bias=False), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)
    compare(script, nn.Sequential(*layers, nn.SiLU()).to(memory_format=layout))


def test_evaluation_between_training_steps():
    def script(model, prepare):
        run, results = prepare(model), []
        for mode in (torch.no_grad, torch.inference_mode):
            results += regress(model.train(), run)
            model.eval()
            with mode():
                results.append(output := run(torch.randn(5, 6)))
            results += [output.requires_grad, output.is_inference()]
        return results + regress(model.train(), run)

    compare(script, small_network().append(nn.Dropout(0.5)))


def test_graph_breaks_and_branches_on_data():
    def script(model, prepare):
        taken = []

        def forward(x):
            hidden = model[1](model[0](x))
            torch._dynamo.graph_break()
            hidden = F.leaky_relu(hidden)
            if x.sum() > 0:
                taken.append(True)
                hidden = hidden.sin()
            return model[3](model[2](hidden)).mean()

        signs = torch.tensor([1, -1, 1, -1]).view(4, 1, 1, 1)
        losses = train(model, prepare(forward), (torch.rand(4, 1, 5, 6) * signs).unbind())
        assert len(taken) == 2
        return losses

    assert compare(script, small_network()).graph_breaks


@slow
@pytest.mark.parametrize("dynamic", [None, True])
def test_changing_shapes_need_no_more_graphs_than_aot_eager(dynamic):
    shapes = [(3, 7), (3, 9), (4, 16), (2, 17), (5, 5), (2, 70), (16, 2)]
    model, start = LanguageModel(), graph_count()

    def script(model, prepare):
        return train(model, prepare(model), batches(shapes))

    compare(script, model, dynamic=dynamic)
    ours = graph_count() - start
    torch._dynamo.reset()
    script(model, functools.partial(torch.compile, backend="aot_eager", dynamic=dynamic))
    assert ours <= graph_count() - start - ours


def test_a_saved_state_dict_resumes_training_in_either_direction():
    def through_a_file(state):
        torch.save(state, file := io.BytesIO())
        return torch.load(io.BytesIO(file.getvalue()))

    model, plain = LanguageModel(), LanguageModel()
    model.compile(backend="ascend", options={"strict": True})
    start = through_a_file(plain.state_dict())
    train(model, model)
    graphs = graph_count()
    for assign in (False, True):  # `assign` gives the parameters new memory.
        model.load_state_dict(through_a_file(start), assign=assign)
        twin = copy.deepcopy(plain)
        torch.testing.assert_close(train(model, model), train(twin, twin))
    plain.load_state_dict(through_a_file(model.state_dict()))
    torch.testing.assert_close(plain.state_dict(), twin.state_dict())
    assert graph_count() == graphs


def test_a_parameter_whose_data_is_swapped_is_read_afresh():
    def script(model, prepare):
        run = prepare(model)
        losses = regress(model, run)
        for parameter in model.parameters():
            parameter.data = parameter.data * 0.5
        return losses + regress(model, run)

    compare(script, small_network())


def test_a_saved_tensor_changed_in_place_is_an_error_as_in_eager():
    x = torch.randn(4, requires_grad=True)
    loss = compiled(lambda x: x.sin().sum())(x)
    x.detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_kernel_that_writes_in_place_invalidates_what_eager_saved():
    x = torch.randn(4, requires_grad=True)
    loss = x.sin().sum()
    with torch.no_grad():
        compiled(lambda x: x.mul_(2).add_(1))(x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
