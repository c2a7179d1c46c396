"""transformers' flash attention is one graph for every packing, with eager's values."""

import copy
from itertools import accumulate
from unittest import mock

import pytest
import torch
import torch_npu
import transformers
from attention_support import fused_calls, seen
from device_support import simulated_only
from support import assert_same, compiled, reporting
from torch._dynamo.testing import CompileCounterWithBackend
from torch._dynamo.utils import counters
from transformers import masking_utils, modeling_flash_attention_utils as flash

import torch_ascend_backend as ascend
from torch_ascend_backend._libraries import hugging_face_flash_attention as ours

pytestmark = [simulated_only, pytest.mark.filterwarnings("ignore::FutureWarning")]
slow = pytest.mark.slow
FLASH = "flash_attention_2"


def padded(*rows):
    return {"attention_mask": torch.tensor([[x == "x" for x in row] for row in rows]).long().npu()}


def by_positions(*lengths):
    return {"position_ids": torch.cat([torch.arange(n) for n in lengths])[None].npu()}


def flattened(*lengths):
    """As transformers' padding-free collator gives them."""
    ends = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)
    given = {"cu_seq_lens_q": ends.npu(), "cu_seq_lens_k": ends.npu()}
    given |= {"max_length_q": max(lengths), "max_length_k": max(lengths)}
    return given | by_positions(*lengths)


def shape_of(batch):
    return batch.get("attention_mask", batch.get("position_ids")).shape


def made_mask(x, attention_mask):
    batch, length = x.shape[:2]
    sizes = {"batch_size": batch, "q_length": length, "kv_length": length}
    given = None if attention_mask is None else attention_mask.bool()
    return masking_utils.flash_attention_mask(**sizes, attention_mask=given)


def attend(x, mask, **given):
    query, key, value = (x * 0.7).split([4, 2, 2], dim=2)
    given = {"is_causal": True, "attn_implementation": FLASH, **given}
    return x.sum(2, True) + flash._flash_attention_forward(
        query, key, value, mask, x.size(1), **given
    )


def two_layers(x, attention_mask=None, **given):
    mask = made_mask(x, attention_mask)
    return attend(attend(x, mask, **given).repeat(1, 1, 2, 1), mask, **given)


def require_eagers(run, fn, batch):
    """Gives the operator's calls."""
    x = torch.randn(*shape_of(batch), 8, 16).npu().requires_grad_()
    with fused_calls() as calls:
        got = seen(lambda x: run(x, **batch), x)
    assert_same(got, seen(lambda x: fn(x, **batch), x))
    return calls


BATCHES = {
    "padded": [
        (padded("xxxxx", "xxx..", "x...."), [5, 8, 10, 11, 15]),
        (padded("xxxxxxx", "...xxxx"), [7, 10, 14]),
        (padded("xxxxxx", "xxxxxx", "xxxxxx"), None),
        (padded(".xxxx.", "......", "xx.xx."), [4, 8, 18]),
    ],
    "flattened": [
        (flattened(3, 4), [3, 7]),
        (flattened(4, 4), [4, 8]),
        (flattened(2, 1, 5, 3), [2, 3, 8, 11]),
        (flattened(9), [9]),
    ],
    "positions": [
        (by_positions(3, 4), [3, 7]),
        (by_positions(2, 1, 5), [2, 3, 8]),
        (by_positions(9), None),
    ],
    "positions beside a mask": [
        (by_positions(3, 4) | padded("xxxxxxx"), [3, 7]),
        (by_positions(3, 5) | padded("xxxxxx.."), [6, 8]),
    ],
}


@pytest.mark.parametrize("kind", BATCHES)
def test_a_new_packing_needs_no_new_graph(kind):
    run = compiled(two_layers, dynamic=None, fullgraph=True, verify="off", tune=False)
    counters.clear()
    for batch, ends in BATCHES[kind]:
        with mock.patch.object(ours, "_read_batch", wraps=ours._read_batch) as read:
            calls = require_eagers(run, two_layers, batch)
        assert [call.actual_seq_qlen or None for call in calls] == [ends, ends]
        assert read.call_count == 1
    assert counters["stats"]["unique_graphs"] == 2  # Dynamo's first is always for one size.


@pytest.mark.parametrize(
    "batch", [padded("xxx..", ".xxxx"), pytest.param(flattened(3, 4), marks=slow)]
)
def test_dropout_draws_eagers_mask(batch):
    run = compiled(two_layers, fullgraph=True, tune=False)
    require_eagers(run, two_layers, batch | {"dropout": 0.3, "is_causal": False})


def test_a_full_mask_that_transformers_did_not_make_still_overrules_positions():
    def fn(x, attention_mask, position_ids):
        return attend(x, attention_mask, position_ids=position_ids)

    with reporting() as report:
        require_eagers(compiled(fn, fullgraph=True), fn, by_positions(3, 4) | padded("xxxxxxx"))
    assert "1 flash attention(s): 4 heads in 2 groups" in str(report())


def test_a_mask_that_something_else_reads_is_still_none_without_padding():
    def fn(x, attention_mask):
        mask = made_mask(x, attention_mask)
        return attend(x, mask), mask

    run = compiled(fn, verify="off", tune=False)
    x = torch.randn(2, 3, 8, 16).npu()
    assert run(x, **padded("xxx", "xxx"))[1] is None
    require_eagers(run, fn, padded("xxx", "xx."))


@slow
def test_another_backend_sees_transformers_own_code():
    compiled(torch.sin)(torch.ones(1))
    counter = CompileCounterWithBackend("eager")
    require_eagers(torch.compile(two_layers, backend=counter), two_layers, padded("xxx", "xx."))
    assert counter.graphs and not any("ascend" in graph.code for graph in counter.graphs)


@slow
def test_a_release_with_a_new_parameter_is_left_alone():
    on_npu = transformers.integrations.npu_flash_attention
    changed = mock.patch.object(on_npu, "npu_flash_attn_func", lambda q, k, v, window_size: q)
    flash.lazy_import_flash_attention(FLASH)
    run = compiled(two_layers, verify="off", tune=False)
    with changed, pytest.warns(UserWarning, match="it has the new parameter window_size"):
        require_eagers(run, two_layers, by_positions(3, 4))


def test_a_graph_that_reads_the_batch_is_not_replayed():
    run = compiled(two_layers, replay=True, verify="off", tune=False)
    with pytest.warns(UserWarning, match="makes the host wait"):
        for lengths in ((3, 4), (3, 4), (3, 4), (5, 2), (5, 2), (5, 2), (1, 6)):
            require_eagers(run, two_layers, by_positions(*lengths))


SIZES = {
    "hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2,
    "head_dim": 16, "num_hidden_layers": 3, "vocab_size": 128, "use_cache": False,
}  # fmt: skip
WINDOWS = {"sliding_window": 3, "layer_types": ["sliding_attention", "full_attention"] * 2}


@slow
@pytest.mark.parametrize("is_by_block", [False, True])
@pytest.mark.parametrize(
    ("family", "settings", "kind"),
    [
        ("qwen3", {}, "flattened"),
        ("llama", {"attention_dropout": 0.2}, "padded"),
        ("gemma3_text", WINDOWS | {"num_hidden_layers": 4}, "positions"),
    ],
)
def test_checkpointed_models(family, settings, kind, is_by_block):
    config = transformers.AutoConfig.for_model(family, **SIZES | settings)
    eager = transformers.AutoModel.from_config(config, attn_implementation=FLASH).npu().train()
    eager.gradient_checkpointing_enable()
    model = copy.deepcopy(eager)
    options = {"strict": True, "tune": False}
    if is_by_block:
        ascend.optimize(model, options)
    else:
        model.compile(backend="ascend", options=options, fullgraph=True)

    def step(model, ids, batch):
        torch.manual_seed(0)
        model.zero_grad()
        hidden = model(input_ids=ids, **batch).last_hidden_state
        (hidden * torch.linspace(-1, 1, 64).npu()).sum().backward()
        return [x.cpu() for x in (hidden.detach(), *(p.grad for p in model.parameters()))]

    for batch, _ in BATCHES[kind]:
        ids = torch.randint(128, shape_of(batch)).npu()
        with mock.patch.object(ours, "_read_batch", wraps=ours._read_batch) as read:
            got = step(model, ids, batch)
        assert_same({"values": got}, {"values": step(eager, ids, batch)}, tol=1e-4)
        assert read.call_count == 1 or (is_by_block and batch["attention_mask"].all())


def by_hand(x, triangle, ends):
    given = {"atten_mask": triangle, "sparse_mode": 3, "scale": 0.25}
    fused = torch_npu.npu_fusion_attention
    return fused(x * 2, x, x, 4, "TND", actual_seq_qlen=ends, actual_seq_kvlen=ends, **given)[0] * 2


def by_hand_from_lengths(x, triangle, lengths):
    return by_hand(x, triangle, [lengths[0], lengths[0] + lengths[1]])


@pytest.mark.parametrize(
    ("fn", "packings", "graphs"),
    [
        (by_hand, [[3, 9], [4, 9], [1, 2, 9], [2, 3, 5, 7, 9]], 4),
        (by_hand_from_lengths, [[3, 6], [4, 5], [7, 2], [2, 7]], 2),
    ],
)
def test_a_users_packed_call_needs_no_graph_for_each_packing(fn, packings, graphs):
    run = compiled(fn, dynamic=None, fullgraph=True, tune=False)
    triangle = torch.ones(2048, 2048, dtype=torch.bool).triu(1).npu()
    counters.clear()
    for packing in packings:
        args = torch.randn(9, 4, 16).npu().requires_grad_(), triangle, packing
        assert_same(seen(run, *args), seen(fn, *args))
    # An older Dynamo guards on the length of any list that is passed to a function.
    is_one_input = fn is by_hand and torch.__version__ >= "2.13"
    assert counters["stats"]["unique_graphs"] == (1 if is_one_input else graphs)
