"""Padded tiles: tensors of a fixed shape in which only a box, from the origin, holds data."""
