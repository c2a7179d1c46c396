"""Attention on the NPU, called or written out, becomes the fused operator in its best mode.

| `attention.py`             | is the pass for `scaled_dot_product_attention`            |
| `written_out_attention.py` | is the pass for a matmul, a softmax and a matmul          |
| `fusing.py`                | puts the operator of `ops/attention/` in their place      |
| `layouts.py`               | finds the unrepeated heads, and the layout with no copies |
| `masks.py`                 | turns the mask into the operator's operands               |
| `recipes.py`               | names a mask, so that all layers share one reading of it  |
"""
