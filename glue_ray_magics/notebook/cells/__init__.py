"""Notebook kernel: reading a cell, and sending each part to where it runs."""
