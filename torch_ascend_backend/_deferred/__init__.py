"""Carries a model's head out through DDP, FSDP or ZeRO-2, to the graph that holds the user's loss.

    @torch.compile(backend="ascend")
    def loss(batch):
        logits = wrapped(**batch).logits        # The engine's code cuts the graph here.
        return logits.log_softmax(-1).gather(...)

A head and its loss need no whole logits, but only if they are in one graph. So the head returns a
tensor that holds its operands and no values, and the graph that receives it begins with the head.

| `heads.py`  | finds the head of a wrapped model that compiled code calls, and defers it |
| `logits.py` | is that tensor. Whoever else reads it gets the values that eager gives     |
| `edits.py`  | notes a cast, a temperature or a soft cap that is applied to it on the way |
| `graphs.py` | puts the head into the graph that receives it                              |
"""
