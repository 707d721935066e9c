"""Keras objects as bytes, for either side. Importing this imports no framework."""
