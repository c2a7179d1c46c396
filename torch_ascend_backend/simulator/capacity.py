"""Each chip's device memory, from the platform files of CANN's runtime (hicann/runtime)."""

from __future__ import annotations

VARIABLE = "_TORCH_ASCEND_SIMULATED_MEMORY"  # In bytes, for `stand_in.c`.
_USUAL_GIB = 64
_OTHER_GIB = {
    16: "950DT_950y",
    24: "950DT_950x 950PR_950z",
    32: "910A 910B 910ProA 910ProB 910PremiumA 910B4 910_9363",
    56: "950DT_9578 950DT_9588",
    84: "950DT_9574 950DT_9577 950DT_9584 950DT_9587 950PR_957c",
    96: "950DT_9572 950DT_9575 950DT_9582 950DT_9582x 950DT_9585 950DT_9592 950DT_9595 "
    "950DT_95A2 950PR_957d",
    112: "950PR_957b 950PR_957bx 950PR_958b",
    126: "950DT_9573 950DT_9583",
    128: "950PR_9579 950PR_9589 950PR_9599",
    144: "950DT_9571 950DT_9581 950DT_9581x 950DT_9591 950DT_95A1",
}


def device_bytes(soc_name: str) -> int:
    model = soc_name.removeprefix("Ascend")
    return next((n for n, own in _OTHER_GIB.items() if model in own.split()), _USUAL_GIB) << 30
