"""Judges a compiled result against eager's, cell by cell, with float64 to settle rounding."""

import torch

# Relative to the cell, and to the largest cell of its tensor. A half type's is two of its ulp.
TOLERANCES = {
    torch.float64: (1e-7, 1e-7),
    torch.float32: (1e-5, 2e-6),
    torch.float16: (2**-9, 2**-13),
    torch.bfloat16: (2**-6, 2**-10),
}


def _strides(x):
    return [stride for stride, size in zip(x.stride(), x.shape) if size > 1 and x.numel()]


def _cells(x):
    x = x.detach().cpu()
    x = x if x.layout == torch.strided else x.to_dense()
    if x.is_complex():
        x = torch.view_as_real(x.resolve_conj())
    return x


def _largest(x):
    return x.nan_to_num(0, 0, 0).abs().max().item() if x.numel() else 0.0


def _is_close(a, b, relative, absolute):
    return torch.isclose(a, b, rtol=relative, atol=absolute, equal_nan=True)


def value_difference(got, want, precise=None, coarsest=None, least_scale=1.0):
    """How `got` differs from eager's `want`, or None.

    `precise()` gives the same result computed in float64, or None. A cell that differs from
    eager's is right if it is that close to float64, or no further from it than twice eager's
    worst cell. `coarsest` is the least exact type that the computation passes through.
    A tensor whose largest cell is below `least_scale` is allowed the errors of one that large.
    """
    if not isinstance(got, torch.Tensor) or not isinstance(want, torch.Tensor):
        if got is None or want is None:  # A gradient of zeros may be left out.
            other = want if got is None else got
            return "one is None" if other is not None and _cells(other).any() else None
        same = type(got) is type(want) and (got == want or (got != got and want != want))
        return None if same else f"{got!r} is not {want!r}"
    if (got.shape, got.dtype) != (want.shape, want.dtype):
        return f"{got.dtype}{list(got.shape)} is not {want.dtype}{list(want.shape)}"
    got = _cells(got)
    want = _cells(want)
    if want.dtype not in TOLERANCES:
        right = got == want
    else:
        relative, absolute = max(TOLERANCES[want.dtype], TOLERANCES.get(coarsest, (0, 0)))
        dtype = want.dtype
        got = got.double()
        want = want.double()
        absolute *= max(_largest(want), least_scale)
        right = _is_close(got, want, relative, absolute)
        exact = precise() if precise and not right.all() else None
        if isinstance(exact, torch.Tensor) and (exact := _cells(exact)).shape == want.shape:
            exact = exact.double()
            right |= _is_close(got, exact, relative, absolute + 2 * _largest(want - exact))
            # Past the type's range, the right result is the infinity that float64's rounds to.
            right |= got == exact.to(dtype)
    if right.all():
        return None
    place = tuple((~right).nonzero()[0].tolist())
    wrong = f"{(~right).sum().item()} of {right.numel()} cells"
    return f"{wrong}; at {place}, {got[place].item()} is not {want[place].item()}"


def differences(got, want, precise=None, coarsest=None, strides=True):
    """What differs between two dicts of named results, by name."""
    if got.keys() != want.keys():
        return {"results": f"{list(got)} are not {list(want)}"}
    found = {}
    for name, expected in want.items():
        exact = precise and (lambda name=name: precise().get(name))
        if text := value_difference(got[name], expected, exact, coarsest):
            found[name] = text
        pair = [x for x in (got[name], expected) if getattr(x, "layout", None) == torch.strided]
        if strides and len(pair) == 2 and _strides(pair[0]) != _strides(pair[1]):
            found[f"strides of {name}"] = f"{pair[0].stride()} are not {pair[1].stride()}"
    return found
