"""What the user can do about code that Dynamo leaves in eager."""

from .._torch_private import dynamo_settings

FOR_THE_LIMIT = (
    "keep that value the same from call to call, or pass it as a tensor; for sizes, compile with "
    "dynamic=True; or raise torch._dynamo.config.recompile_limit"
)
OPTIMIZE = (
    "call torch_ascend_backend.optimize(model) in place of torch.compile, or start the job with "
    "`ascend-backend run`: both compile block by block, inside hooks and checkpoints"
)
_REPORT = "report the model to torch-ascend-backend, since the line is a library's and not yours"
# By words in Dynamo's reason, which has no code for them. The first match counts.
_BY_WORDS = {
    "side effect": "move the side effect out of the checkpointed function, or set "
    "torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint = True to have it once",
    "disable": "remove torch.compiler.disable, or put it on a smaller function",
    "data-dependent": "replace the branch on a tensor's value with torch.where or torch.cond",
    "item()": "keep the value in a tensor, or read it outside the compiled function",
    "print": "print outside the compiled function",
    "logg": "log outside the compiled function",
    "dynamic shape": "use a mask with torch.where, so that no size depends on data",
}
_OTHERWISE = "move that line out of the compiled function, or write it with torch's operators"


def for_a_break(reason: str, line: str | None) -> str:
    """`line` begins with its file's path."""
    if is_a_librarys(line):
        return for_a_library()
    matches = (remedy for words, remedy in _BY_WORDS.items() if words in reason.lower())
    return next(matches, _OTHERWISE)


def for_a_library() -> str:
    return _REPORT if dynamo_settings.is_sharing_graphs() else OPTIMIZE


def is_a_librarys(line: str | None) -> bool:
    """The user cannot be asked to edit an installed package."""
    path = (line or "").partition(": ")[0]
    if "/torch/nn/modules/" in path:  # It only calls the user's modules.
        return False
    return "/site-packages/" in path or "/dist-packages/" in path
