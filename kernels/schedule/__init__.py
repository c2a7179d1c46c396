"""From tensor expressions to loop nests: indices, axes, layout and cost."""
