import pytest
import torch
from support import check, leaf, reporting

from torch_ascend_backend._options import parse_options


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (
            {"options": {"strct": True}},
            "unknown option 'strct'; valid ones are 'disable', 'verify'",
        ),
        ({"options": {"verify": "yes"}}, "valid ones are 'first', 'always', 'off'"),
        ({"options": {"strict": "no"}}, "valid ones are True, False"),
        ({"options": {"disable": ["fusion"]}}, "unknown pass 'fusion'.*'fuse'"),
        ({"options": {"disable": 3}}, "must be a list"),
        ({"options": {"cpu_ops": ["sortt"]}}, "unknown operator 'sortt'"),
        ({"options": {"dump_dir": True}}, "must be a path"),
        ({"mode": "fast"}, "unknown mode 'fast'.*'reduce-overhead'"),
    ],
)
def test_a_bad_setting_lists_the_valid_ones(settings, message):
    with pytest.raises(Exception, match=message):
        torch.compile(lambda x: x + 1, backend="ascend", **settings)(torch.ones(2))


@pytest.mark.parametrize("mode", ["reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"])
def test_modes_change_nothing_on_the_cpu(mode):
    fused, x = torch.compile(lambda x: x.exp() + 1, backend="ascend", mode=mode), torch.randn(3)
    with reporting() as report:
        torch.testing.assert_close(fused(x), x.exp() + 1)
    assert len(report().kernels) == 1


@pytest.mark.parametrize(
    "name", ["sort", "aten.sort", "aten::sort", torch.sort, torch.ops.aten.sort]
)
def test_operators_can_be_named_in_any_usual_way(name):
    assert parse_options(None, {"cpu_ops": [name]}).cpu_ops == ("aten.sort",)


def test_dump_dir_holds_each_pass_and_each_kernel(tmp_path):
    report = check(lambda x: x.exp() * x, leaf(3), kernels=2, dump_dir=tmp_path)
    folders = sorted(tmp_path.iterdir())
    assert [folder.name[2:] for folder in folders] == [
        "pre_autograd",
        "joint",
        "forward",
        "backward",
    ]
    assert "tangents" in next(folders[1].glob("*_inner_copies.txt")).read_text()
    for kernel, folder in zip(report.kernels, folders[2:], strict=True):
        assert (folder / f"{kernel.name}.c").read_text() == kernel.source
        assert "aten.mul" in (folder / "0_captured.txt").read_text()
        assert kernel.name in next(folder.glob("*_fuse.txt")).read_text()
