import copy

import pytest
import torch
import torch.nn.functional as F
import torch_npu
import workloads
from torch.utils.checkpoint import checkpoint

from torch_ascend_backend.simulator import record_launches
from torch_ascend_backend.simulator.errors import SimulatorError

EAGER_LAUNCHES = dict(
    softmax_grad=5,
    masked_softmax=8,
    reshape_chain=5,
    add_rms_norm=21,
    swiglu=5,
    rotary=15,
    cross_entropy=6,
    small_chain=40,
    gpt2=271,
    llama=539,
    bert=231,
)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def outcome(function, inputs, device):
    """The function's output, then the gradient of each floating-point input."""
    moved = [x.to(device).detach().requires_grad_(x.is_floating_point()) for x in inputs]
    output = function(*moved)
    assert output.device.type == device
    if not output.requires_grad:
        return [output.cpu()]
    upstream = torch.linspace(0.5, 1.5, output.numel()).view(output.shape).to(output)
    gradients = torch.autograd.grad(output, [x for x in moved if x.requires_grad], upstream)
    return [tensor.cpu() for tensor in (output, *gradients)]


def agree(on_npu, *inputs, on_cpu=None, tolerance=1e-4):
    inputs = [torch.randn(x) if isinstance(x, tuple) else x for x in inputs]
    actual, expected = outcome(on_npu, inputs, "npu"), outcome(on_cpu or on_npu, inputs, "cpu")
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("name", EAGER_LAUNCHES)
def test_workload_gives_the_cpus_results_in_the_known_launches(name):
    make = getattr(workloads, name)
    expected = make().step()
    torch.manual_seed(0)
    workload = make(workloads.Setting(device="npu"))
    with record_launches() as names:
        actual = workload.step()
    torch.testing.assert_close(actual, expected, check_device=False, rtol=1e-3, atol=1e-3)
    assert len(names) == EAGER_LAUNCHES[name]


@pytest.mark.parametrize("left", [(4,), (3, 4), (1, 3, 4), (2, 3, 4), (5, 1, 3, 4)], ids=str)
@pytest.mark.parametrize("right", [(4,), (4, 6), (1, 4, 6), (2, 4, 6)], ids=str)
def test_matmul_gradients(left, right):
    agree(torch.matmul, left, right)


def assign_through_mask(x):
    y = x.clone()
    y[x > 0] = x[x > 0] * 2
    return y


def update_a_strided_view(x):
    y = x.clone()
    y.t()[::2].mul_(3).add_(1).clamp_(max=2)
    return y


ONE_INPUT = {
    "nonzero": lambda x: (x > 0).nonzero(),
    "nothing nonzero": lambda x: (x > 99).nonzero(),
    "masked_select": lambda x: x.masked_select(x > 0),
    "boolean index": lambda x: x[x[:, 0] > 0],
    "boolean assignment": assign_through_mask,
    "unique": lambda x: torch.cat(
        x.long().flatten().unique(return_inverse=True, return_counts=True)
    ),
    "unique_consecutive": lambda x: x.long().unique_consecutive(),
    "bincount": lambda x: x.abs().long().flatten().bincount(),
    "one_hot": lambda x: F.one_hot(x.abs().long()),
    "repeat_interleave": lambda x: x.repeat_interleave(x[:, 0].abs().long() + 1, 0),
    "strided update": update_a_strided_view,
    "numbers": lambda x: (x.long() * 0.5 + 2) / 3 - x**2,
    "casts": lambda x: x.half().t().float(),
    "topk": lambda x: x.topk(2).values,
    "logsigmoid": F.logsigmoid,
    "max_pool2d": lambda x: F.max_pool2d(x[None, None], 2),
    "max_pool3d": lambda x: F.max_pool3d(x.view(1, 1, 2, 4, 6), 2),
    "prelu": lambda x: F.prelu(x, x[0].exp()),
    "l1_loss": lambda x: F.l1_loss(x[:3], x[3:]),
    "kl_div": lambda x: F.kl_div(x[:3], x[3:].softmax(-1), reduction="sum"),
    "binary cross-entropy": lambda x: F.binary_cross_entropy_with_logits(
        x, (x.flip(0) > 0).float(), pos_weight=x[0].detach().exp()
    ),
    "empty": lambda x: x[:0].exp().sum(0),
}


@pytest.mark.parametrize("name", ONE_INPUT)
def test_operator(name):
    agree(ONE_INPUT[name], (6, 8), tolerance=1e-3)


def test_convolution_and_batch_norm():
    def block(x, weight, gain):
        return F.batch_norm(F.conv2d(x, weight, padding=1), None, None, gain, gain, training=True)

    agree(block, (2, 3, 6, 6), (4, 3, 3, 3), (4,), tolerance=1e-3)


def test_transformer_layer():
    layer = torch.nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0)
    agree(lambda x: copy.deepcopy(layer).to(x.device)(x), (5, 2, 16))


def test_printing():
    assert str(torch.tensor([1.5, 0.0]).npu() * 2) == "tensor([3., 0.], device='npu:0')"


@pytest.mark.parametrize("drop", [F.dropout, lambda x, p: torch.native_dropout(x, p, True)[0]])
def test_dropout_is_seeded_and_its_gradient_uses_its_mask(drop):
    x = torch.ones(41, 103, device="npu", requires_grad=True)
    cpu_state = torch.get_rng_state()
    first, second = drop(x, 0.25), drop(x, 0.25)
    assert torch.equal(torch.get_rng_state(), cpu_state)
    assert first.unique().tolist() == pytest.approx([0, 4 / 3])
    assert (first == 0).float().mean().item() == pytest.approx(0.25, abs=0.03)
    assert not torch.equal(first, second)
    torch.testing.assert_close(torch.autograd.grad(first.sum(), x)[0], first)
    torch.manual_seed(0)
    assert torch.equal(drop(x, 0.25), first)


def test_dropout_mask_is_packed():
    _, mask = torch.native_dropout(torch.ones(130, device="npu"), 0.5, True)
    assert (mask.dtype, mask.shape) == (torch.uint8, (32,))


def test_checkpointing_draws_the_same_dropout_again():
    x = torch.ones(256, device="npu", requires_grad=True)
    y = checkpoint(F.dropout, x, use_reentrant=False)
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0], y)


@pytest.mark.parametrize("draw", [torch.rand, torch.randn, torch.randperm])
def test_random_factories_follow_the_devices_seed(draw):
    first, second = draw(50, device="npu"), draw(50, device="npu")
    torch.npu.manual_seed(0)
    assert torch.equal(draw(50, device="npu"), first) and not torch.equal(first, second)


@pytest.mark.parametrize("options", [{}, {"is_causal": True}, {"scale": 0.3}], ids=str)
def test_default_attention(options):
    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, enable_gqa=True, **options)

    with record_launches() as names:
        agree(attend, (2, 4, 5, 8), (2, 2, 7, 8), (2, 2, 7, 8))
    assert sum("FlashAttention" in name for name in names) == 2


def test_attention_with_a_mask_that_hides_a_whole_row():
    visible = torch.rand(2, 1, 5, 5) > 0.4
    visible[0, 0, 2] = False
    agree(F.scaled_dot_product_attention, *[(2, 3, 5, 8)] * 3, visible)


@pytest.mark.parametrize("layout", ["BNSD", "BSND", "BSH", "SBH"])
def test_fusion_attention_layouts(layout):
    def arrange(x):
        x = x if layout == "BNSD" else x.transpose(1, 2)
        x = x.flatten(2) if len(layout) == 3 else x
        return x.transpose(0, 1) if layout == "SBH" else x

    agree(
        lambda *qkv: torch_npu.npu_fusion_attention(*map(arrange, qkv), 3, layout, scale=0.5)[0],
        *[(2, 3, 5, 8)] * 3,
        on_cpu=lambda *qkv: arrange(F.scaled_dot_product_attention(*qkv, scale=0.5)),
    )


@pytest.mark.parametrize(
    "attend",
    [
        lambda q, v: F.scaled_dot_product_attention(q, q, v, dropout_p=0.5),
        lambda q, v: torch_npu.npu_fusion_attention(q, q, v, 1, "BNSD", keep_prob=0.5)[0],
    ],
)
def test_attention_dropout_is_shared_with_the_gradient(attend):
    q = torch.randn(1, 1, 16, 16, device="npu")
    identity = torch.eye(16, device="npu")[None, None].requires_grad_()
    weights = attend(q, identity)
    assert 64 < (weights == 0).sum() < 192
    (gradient,) = torch.autograd.grad(weights, identity, identity)
    torch.testing.assert_close(gradient, weights.mT)


def test_rms_norm():
    def on_cpu(x, gain):
        return F.rms_norm(x, (16,), gain, 1e-5)

    agree(lambda x, g: torch_npu.npu_rms_norm(x, g, 1e-5)[0], (2, 3, 16), (16,), on_cpu=on_cpu)


def test_swiglu():
    agree(torch_npu.npu_swiglu, (3, 16), on_cpu=lambda x: F.silu(x[:, :8]) * x[:, 8:])


@pytest.mark.parametrize("mode", ["half", "interleave"])
def test_rotary_mul(mode):
    def on_cpu(x, cos, sin):
        if mode == "half":
            return x * cos + torch.cat((-x[..., 4:], x[..., :4]), -1) * sin
        turned = torch.view_as_complex(x.unflatten(-1, (4, 2))) * 1j
        return x * cos + torch.view_as_real(turned).flatten(-2) * sin

    shapes = (2, 3, 5, 8), (1, 1, 5, 8), (1, 1, 5, 8)
    agree(lambda *operands: torch_npu.npu_rotary_mul(*operands, mode), *shapes, on_cpu=on_cpu)


@pytest.mark.parametrize(
    ("operator", "shapes", "limit"),
    [
        (torch_npu.npu_rms_norm, [(8,), (8,)], "2 to 8 dimensions"),
        (torch_npu.npu_rms_norm, [(2, 8), (1,)], "last axes"),
        (lambda x: torch_npu.npu_swiglu(x.t()), [(4, 8)], "contiguous"),
        (torch_npu.npu_swiglu, [(4, 7)], "even extent"),
        (torch_npu.npu_rotary_mul, [(1, 1, 2, 896)] * 3, "below 896"),
        (lambda q: torch_npu.npu_fusion_attention(q, q, q, 1, "BNSD"), [(1, 1, 2, 776)], "768"),
    ],
)
def test_documented_limits(operator, shapes, limit):
    with pytest.raises(RuntimeError, match=f"CANN requires .*{limit}"):
        operator(*(torch.ones(shape, device="npu") for shape in shapes))


def test_what_has_no_reference_raises():
    x = torch.ones(1, 1, 4, 4, device="npu")
    with pytest.raises(SimulatorError, match="no reference for npu::npu_fast_gelu"):
        torch_npu.npu_fast_gelu(x)
    with pytest.raises(SimulatorError, match="does not model `sink`"):
        torch_npu.npu_fusion_attention(x, x, x, 1, "BNSD", sink=x[0, 0, 0, :1])
    assert (x + 1).sum().item() == 32


def small_model():
    return torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.LayerNorm(16), torch.nn.Tanh())


@pytest.mark.parametrize(
    "make",
    [
        lambda p: torch.optim.SGD(p, 0.1, momentum=0.9, foreach=True),
        lambda p: torch.optim.AdamW(p, 0.01, foreach=True),
        lambda p: torch.optim.AdamW(p, 0.01, foreach=False),
        lambda p: torch.optim.AdamW(p, 0.01, fused=True),
    ],
)
def test_optimizers(make):
    x, original = torch.randn(4, 8), small_model()

    def trained(device):
        model = copy.deepcopy(original).to(device)
        optimizer = make(model.parameters())
        for _ in range(3):
            optimizer.zero_grad()
            model(x.to(device)).square().sum().backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
        return model.cpu().state_dict()

    torch.testing.assert_close(trained("npu"), trained("cpu"), rtol=1e-4, atol=1e-4)


def test_grad_scaler_skips_an_overflowing_step():
    weight = torch.ones(4, device="npu", requires_grad=True)
    optimizer, scaler = torch.optim.SGD([weight], 0.5), torch.amp.GradScaler("npu", init_scale=8.0)
    for factor in (torch.inf, 1.0):
        optimizer.zero_grad()
        scaler.scale((weight * factor).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
    assert (weight.tolist(), scaler.get_scale()) == ([0.5] * 4, 4.0)


def test_gpt2_trains_with_dropout_and_default_attention_under_autocast():
    settings = dict(n_layer=1, attn_pdrop=0.1, resid_pdrop=0.1, attn_implementation="sdpa")
    workload = workloads.gpt2(workloads.Setting(device="npu"), **settings)
    optimizer, losses = torch.optim.AdamW(workload.leaves, 1e-3), []
    for _ in range(3):
        with torch.autocast("npu", torch.bfloat16):
            loss = workload.function(workload.inputs[0][:, :32])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[2] < losses[1] < losses[0]


def test_aot_eager():
    def block(x, weight):
        heads = F.layer_norm(x @ weight, (8,)).view(2, 1, 5, 8)
        return F.scaled_dot_product_attention(heads, heads, heads, is_causal=True) * 2

    compiled = torch.compile(block, backend="aot_eager", fullgraph=True)
    agree(compiled, (2, 5, 4), (4, 8), on_cpu=block)


def test_default_device_and_inference_mode():
    with torch.device("npu"), torch.inference_mode():
        x = torch.arange(6.0).view(2, 3)
        assert x.is_npu and (x @ x.t()).add_(1).tolist() == [[6, 15], [15, 51]]


def test_second_device():
    x = torch.arange(3.0, device="npu:0").to("npu:1").requires_grad_()
    (x * x).sum().backward()
    assert (x.grad.device.index, x.grad.tolist()) == (1, [0, 2, 4])
    assert torch.npu.current_device() == 0


@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
def test_the_gradient_of_npu_cross_entropy_loss(reduction):
    logits = torch.randn(4, 9, requires_grad=True)
    labels = torch.tensor([1, 8, 3, 0])
    F.cross_entropy(logits, labels, reduction=reduction, ignore_index=3).square().sum().backward()
    on_npu = logits.detach().npu().requires_grad_()
    settings = {"reduction": reduction, "ignore_index": 3}
    loss = torch_npu.npu_cross_entropy_loss(on_npu, labels.npu(), **settings)[0]
    loss.square().sum().backward()
    torch.testing.assert_close(on_npu.grad.cpu(), logits.grad)
