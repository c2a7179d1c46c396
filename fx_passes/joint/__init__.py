"""Passes on the forward and the backward together, in ATen, before they are split."""
