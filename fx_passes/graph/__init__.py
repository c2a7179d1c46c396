"""What every pass works with: nodes, symbols, patterns and its context."""

from .builder import Builder
from .context import EAGER_REASON, Context, leave_in_eager
from .match import kind

__all__ = ["EAGER_REASON", "Builder", "Context", "kind", "leave_in_eager"]
