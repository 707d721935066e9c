"""A training library as small as one can be: a straight line, fitted with NumPy."""

import numpy as np


class Line:
    def __init__(self, inputs):
        self.weights = np.zeros(inputs)

    def __reduce__(self):
        raise TypeError("only its framework can pack a Line")

    def gradient(self, x, y):
        """Of the summed squared error."""
        return 2 * x.T @ (x @ self.weights - y)

    def fit(self, x, y, epochs, each_epoch=lambda epoch: None):
        for epoch in range(epochs):
            each_epoch(epoch)
            self.weights -= 0.1 * self.gradient(x, y) / len(x)
