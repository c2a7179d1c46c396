"""Drives one compile, from Dynamo's graph through the passes and AOTAutograd to a function."""
