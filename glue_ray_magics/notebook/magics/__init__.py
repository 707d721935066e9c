"""Notebook kernel: our magics, their arguments and their help."""
