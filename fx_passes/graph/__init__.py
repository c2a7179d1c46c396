"""What every pass works with: nodes, symbols, patterns and its context."""
