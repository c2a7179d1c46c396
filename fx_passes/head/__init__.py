"""Computes a model's head with its loss, so that a vocabulary's scores are seldom in memory.

A loss needs only a few numbers from each row of scores. Cross-entropy, for one, is

    peak + log(total) - scores[label]      # peak = max(scores), total = sum(exp(scores - peak))

and its gradient is `exp(scores - peak - log(total)) - one_hot(label)`, which is pointwise in the
scores. Each of these can be worked out for a slice of the classes at a time, matmul included.

| `region.py`    | finds the tensors that have an axis of classes                          |
| `picks.py`     | recognises the operators that take one class from each row              |
| `algebra.py`   | gives sums and picks of a softmax in terms of each row's statistics     |
| `rewriting.py` | puts those in place of the softmax, for `joint/head_and_loss.py`        |
| `slicing.py`   | unrolls the result over slices, for `simplify/head_slices.py`           |
| `sample.py`    | tries both steps on the device, and compares with the original operators |
"""
