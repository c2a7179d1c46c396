"""From the graph that the passes leave to a Program: Python source and kernel plans."""
