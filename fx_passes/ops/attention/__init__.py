"""Attention on the NPU as it runs: torch_npu's fused operator, in the mode that suits each batch.

    plan = ascend.attention_plan(mask, ...)                     # Once a step, with one wait.
    result = ascend.fusion_attention(query, key, value, *plan)  # In each layer.

torch_npu's operator takes its mode as constants, but whether a mask is causal, and where packed
sequences end, is known only when the batch is there. A plan carries that through a graph as
tensors, so one graph serves every batch, wherever its mask was made.
"""
