"""The pre-mixing step of manifold-constrained hyper-connections, in tiles of 128 rows.

The last tile is only partly filled, and it is reshaped three times before it is written out. Its
valid shape follows it all the way, so nothing is written past the end of the results.

    python examples/mhc_pre.py [--device npu] [--tokens 300]
"""

import argparse

import torch
from torch import Tensor

import torch_ascend_backend as ascend

N = 4  # Residual streams.
TILE_ROWS = 128
NORM_EPS = 1e-6


def mix(x: Tensor, phi: Tensor, alpha: Tensor, bias: Tensor, eps: float) -> tuple[Tensor, ...]:
    """The operator itself. `x` is `[rows, N, D]`: a tile, or a plain tensor."""
    rows, _, width = x.shape
    flat = x.reshape(rows, N * width).float()
    mixed = (flat @ phi.T) * torch.rsqrt(flat.square().mean(-1, keepdim=True) + NORM_EPS)
    m0, m1, m2 = mixed.split([N, N, N * N], dim=-1)
    b0, b1, b2 = bias.split([N, N, N * N])
    h_pre = torch.sigmoid(alpha[0] * m0 + b0) + eps
    h_in = (h_pre.reshape(rows, N, 1) * x).sum(1).to(x.dtype)
    h_post = 2 * torch.sigmoid(alpha[1] * m1 + b1)
    h_res = (alpha[2] * m2 + b2).reshape(rows, N, N)
    return h_in, h_post, h_res


def one_tile(
    x: Tensor,
    start: int,
    tokens: int,
    weights: tuple[Tensor, Tensor, Tensor],
    results: tuple[Tensor, ...],
    eps: float,
) -> None:
    width = x.shape[2]
    rows = torch.sym_min(tokens - start, TILE_ROWS)
    tile = ascend.view(x, [TILE_ROWS, N, width], [start, 0, 0], valid_shape=[rows, N, width])
    for part, out in zip(mix(tile, *weights, eps), results):
        ascend.assemble(part, [start] + [0] * (out.dim() - 1), out)


compiled_tile = torch.compile(one_tile, backend="ascend", fullgraph=True)


def mhc_pre(
    x: Tensor,
    phi: Tensor,
    alpha: Tensor,
    bias: Tensor,
    eps: float = 1e-6,
    tokens: int | None = None,
    step=compiled_tile,
) -> tuple[Tensor, ...]:
    """`h_in`, `h_post` and `h_res` for the first `tokens` rows of `x`; by default, for all."""
    tokens = len(x) if tokens is None else tokens
    results = (
        x.new_empty(tokens, x.shape[2]),
        phi.new_empty(tokens, N),
        phi.new_empty(tokens, N, N),
    )
    for start in range(0, max(tokens, 1), TILE_ROWS):
        step(x, start, tokens, (phi, alpha, bias), results, eps)
    return results


def make_inputs(tokens: int, width: int, device: str = "cpu") -> list[Tensor]:
    generator = torch.Generator().manual_seed(0)
    columns = 2 * N + N * N
    shapes = [(tokens, N, width), (columns, N * width), (3,), (columns,)]
    x, phi, alpha, bias = (torch.randn(shape, generator=generator) for shape in shapes)
    return [tensor.to(device) for tensor in (x, phi / (N * width) ** 0.5, alpha, bias)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cpu", choices=["cpu", "npu"])
    parser.add_argument("--tokens", type=int, default=300)
    parser.add_argument("--width", type=int, default=64)
    options = parser.parse_args()
    if options.device == "npu":
        import torch_npu  # noqa: F401

    inputs = make_inputs(options.tokens, options.width, options.device)
    for name, got, want in zip(("h_in", "h_post", "h_res"), mhc_pre(*inputs), mix(*inputs, 1e-6)):
        torch.testing.assert_close(got.cpu(), want.cpu(), rtol=1e-4, atol=1e-4)
        print(f"{name} {tuple(got.shape)} matches the plain version")


if __name__ == "__main__":
    main()
