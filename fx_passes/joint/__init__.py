"""Passes on the forward and the backward together: what is saved, and what is recomputed."""
