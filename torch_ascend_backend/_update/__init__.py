"""Clipping and the steps of Adam, AdamW and SGD, as a few launches for any number of weights.

Neither is traced. Each call reads the optimizer as eager does, sorts the weights into tables, and
launches one kernel for each table. So the order of the state, the settings and the set of weights
with a gradient may all change from step to step, and compiling takes no longer for more weights.
"""
