"""Passes that make one forward or backward graph smaller."""
