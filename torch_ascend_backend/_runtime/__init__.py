"""Runs a Program: loading, verification, tuning, replay and the graph cache."""
