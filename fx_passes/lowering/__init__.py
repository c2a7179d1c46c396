"""Expands ATen operators into tensor expressions. Importing a module registers its rules."""

from . import activations, losses, moments, movement, normalisation, pointwise, reductions  # noqa: F401
