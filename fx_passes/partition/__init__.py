"""Splits the joint graph into a forward and a backward: what is saved, and what is recomputed."""
