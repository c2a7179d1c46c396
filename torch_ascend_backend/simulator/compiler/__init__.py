"""Huawei's compiler, run with no device.

`huawei_compiler` takes a kernel as far as its final IR, in a worker process. `measure` reads from
that what a launch moves and computes, and `check` makes the table of `simulate --check`.
"""
