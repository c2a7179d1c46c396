"""`explain` and its report."""
