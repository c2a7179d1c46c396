"""`simulate --no-values`: torch_npu checks, allocates and launches, but large tensors stay unset.

Memory that is never touched costs the host nothing, so a job of any size runs in seconds.

`values` says which tensors are *unset*. A small result that depends on one is made up, by
`operators` for torch_npu's operators and by `kernels` for generated kernels. A float may be any
finite number. An index or a condition can *steer* the program, as a router's `topk` decides how
many rows each expert gets, so it is computed from random *stand-ins* for the unset operands.
"""
