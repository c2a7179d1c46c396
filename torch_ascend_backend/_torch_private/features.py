"""Which of torch's private names each feature needs, and what is lost when one has moved.

No module here imports a private name. It asks a feature for it:

    OutputCode = GRAPH_CACHE.needs("torch._inductor.output_code:OutputCode")

If this torch lacks the name, the import goes on and the feature is off. Its callers look at
`is_available`, and the user is warned once. A caller that does not look gets a `MovedName` when it
uses the name, which is contained like any other exception in a pass.
"""

import functools
import pkgutil
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

import torch

from .._common.notices import MovedName, warn_once

Function = TypeVar("Function", bound=Callable[..., Any])

ALL: list["Feature"] = []


class Feature:
    def __init__(self, loss: str, *, since: str | None = None) -> None:
        """`loss` says what happens without it. Before torch `since` it is off, with no warning."""
        self.loss = loss
        self.names: list[str] = []
        self._missing: list[str] = []
        self._is_expected = since is None or torch.__version__ >= since
        ALL.append(self)

    @property
    def is_available(self) -> bool:
        return self._is_expected and not self._missing

    def needs(self, name: str, otherwise: object = None) -> Any:
        """The object at `module:attribute`; if it has gone, `otherwise` or a placeholder."""
        self.names.append(name)
        try:
            return pkgutil.resolve_name(name)
        except (ImportError, AttributeError):
            self._missing.append(name.replace(":", ".").rstrip("."))
        if otherwise is not None:
            return otherwise
        return _Placeholder(name, (), {"feature": self})

    def or_else(self, default: Callable[[], object]) -> Callable[[Function], Function]:
        """For a function that reads private attributes, which cannot be looked up in advance."""

        def decorate(function: Any) -> Any:
            @functools.wraps(function)
            def guarded(*args: object, **kwargs: object) -> object:
                if self.is_available:
                    try:
                        return function(*args, **kwargs)
                    except AttributeError as error:
                        self.lose(f"the attribute {error.name or error}")
                self.warn_if_lost()
                return default()

            return guarded

        return decorate

    def lose(self, what: str) -> None:
        """Turn the feature off, because `what` was found missing while it ran."""
        self._missing.append(what)
        self.warn_if_lost()

    def warn_if_lost(self) -> None:
        if self._missing and self._is_expected:
            warn_once(self._message(), topic=self._missing[0])

    def refuse(self) -> NoReturn:
        self.warn_if_lost()
        raise MovedName(self._message())

    def _message(self) -> str:
        name = self._missing[0]
        losses = [feature.loss for feature in ALL if name in feature._missing]
        return (
            f"torch {torch.__version__} lacks {name}, so {', and '.join(losses)}. "
            "Upgrade torch-ascend-backend, or use a torch that docs/ascend.md lists as tested."
        )


class _Placeholder(type):
    """Stands for a missing name. It is a class, so that annotations and subclasses still load."""

    feature: Feature

    def __call__(cls, *args: object, **kwargs: object) -> NoReturn:
        cls.feature.refuse()

    def __getattr__(cls, attribute: str) -> NoReturn:
        if attribute.startswith("_"):  # Python's and typing's own probes.
            raise AttributeError(attribute)
        cls.feature.refuse()


def warn_of_losses() -> None:
    for feature in ALL:
        feature.warn_if_lost()


COMPILING = Feature("every graph runs in eager")
GRAPH_CACHE = Feature("graphs are not kept on disk, and each process compiles them", since="2.13")
REPEATED_LAYERS = Feature("repeated layers are compiled one by one, which takes longer")
PADDING = Feature("padding is computed, where it could be skipped")
MANY_TENSORS = Feature("work on a list of tensors is not joined into one kernel")
MISSING_GRADIENTS = Feature("a weight that feeds only unused outputs gets zeros, and not None")
UNFREEZING = Feature("a weight that is unfrozen may need torch.compiler.reset() to be trained")
DECOMPOSITIONS = Feature("some rare activations and updates run in eager")
RANDOM_DRAWS = Feature("graphs that draw random numbers and need a gradient run in eager")
NPU_TRACING = Feature("torch_npu's operators are traced as they are, and may compile at each size")
ATTENTION_SUBSTITUTES = Feature("flash attention and packed sequences break the graph")
LATE_REGISTRATION = Feature("libraries that are imported after torch.compile may break the graph")
OPTIMIZER_STEPS = Feature("an optimizer's step is compiled as torch wrote it")
REPLAY = Feature("graphs are not replayed")
TILES = Feature("tiles run in eager", since="2.8")
FRAMES = Feature("code that Dynamo leaves in eager is not reported")
EXPLAIN = Feature("explain cannot put back the version of a tensor that the function changes")
SHORTCUTS = Feature("compiling and calling a graph take somewhat longer")
