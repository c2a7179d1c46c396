"""`model.compile()` against eager on each engine, and jobs in which one rank runs in eager."""

import pytest
import test_optimized_engines
from test_optimized_engines import comparing

pytestmark = test_optimized_engines.pytestmark
results = test_optimized_engines.results

ENGINES = ["ddp", "fsdp1", "fsdp1_flat", "fsdp2", "zero2", "zero3"]


def trained_alike(runs, results):
    eager, ours = (results[run] for run in runs)
    assert ours["losses"] == pytest.approx(eager["losses"], rel=1e-5)
    assert ours["bytes sent"] <= eager["bytes sent"]
    return eager, ours


@comparing("line", None, [f"{engine}:all" for engine in ENGINES])
def test_the_line_gains_and_names_optimize_where_that_gains_more(runs, results):
    eager, ours = trained_alike(runs, results)
    engine = runs[0].partition(":")[0]
    if engine != "zero3":
        assert ours["launches"] <= 0.5 * eager["launches"]
    is_cut_at_every_layer = engine not in ("ddp", "zero2")
    assert ["optimize" in x for x in ours["warnings"]] == [True] * is_cut_at_every_layer


@comparing("line", "saving", ["zero3:all"])
def test_the_line_keeps_no_gathered_weight(runs, results):
    eager, ours = trained_alike(runs, results)
    assert ours["bytes saved"] <= eager["bytes saved"]


# DDP and FSDP order their collectives themselves. ZeRO-2 follows the order of the gradients.


@comparing("uneven_line", None, ["zero2:all"])
def test_a_rank_in_eager_trains_beside_the_line(runs, results):
    eager, ours = trained_alike(runs, results)
    assert ours["launches"] <= 0.5 * eager["launches"]  # On rank 0.


@comparing("uneven_optimize", None, ["zero2:lora"])
def test_a_rank_in_eager_trains_beside_optimize(runs, results):
    eager, ours = trained_alike(runs, results)
    assert ours["launches"] <= 0.5 * eager["launches"]
