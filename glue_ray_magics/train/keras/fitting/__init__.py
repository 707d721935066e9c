"""`fit`, `evaluate` and `predict` on a group.

Rank 0, the leader, runs Keras's own method, so input, callbacks and logs behave as in one process.
Only the step is replaced: the leader gives each other rank, a follower, its part of the batch.
"""
