"""Attention on the NPU as it runs: torch_npu's fused operator, in the mode that suits each batch.

    plan = ascend.attention_plan(mask, ...)                     # Once a step, with one wait.
    result = ascend.fusion_attention(query, key, value, *plan)  # In each layer.

torch_npu's operator takes its mode as constants, but whether a mask is causal, and where packed
sequences end, is known only when the batch is there. A plan carries that through a graph as
tensors, so one graph serves every batch, wherever its mask was made.

| `facts.py`        | says which keys each query sees, and holds that in a plan               |
| `masks.py`        | is the operator that makes a plan from a mask                           |
| `reading.py`      | finds the facts in a mask's values                                      |
| `sequences.py`    | makes a plan from flash attention's padding mask                        |
| `dense.py`        | gives masks and biases the forms that CANN takes                        |
| `memo.py`         | remembers a plan for the rest of the step                               |
| `operators.py`    | is the operator that attends, with its gradient                         |
| `call.py`         | turns one attention into torch_npu's arguments, which `vendor.py` calls |
| `host.py`         | does the same on the CPU, for a batch whose padding is skipped          |
| `spread_out.py`   | pads such a batch again, if its mask is no set of sequences             |
| `verification.py` | checks each mode on the device before it is used                        |
"""
