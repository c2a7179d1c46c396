"""Passes on Dynamo's graph, which replace a region by one operator that has a gradient."""
