"""Passes on Dynamo's graph. Autograd traces what they add, so they write no backward."""
