"""`activation_memory`: keeps results that a checkpoint would compute again, while there is room.

Whatever is kept can be dropped at any moment, since the code that computes it again is still in
place. So no choice here changes a result, a random number or the order of collectives, and each
rank makes its own.
"""
