"""Makes code that sees one rank's rows compute what it would on the whole batch.

Each rank runs the user's step unchanged, on ordinary variables. The batch's loss is taken to be
the mean of the ranks' losses, weighted by their rows. Where rows meet, the ranks exchange values:
in gradients, losses, metrics, batch normalisation and random numbers. One module does each.
"""
