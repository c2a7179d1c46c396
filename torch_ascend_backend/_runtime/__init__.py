"""Loads a Program and runs it on real tensors."""
