"""Session kernel: what cells and Ray workers print, on its way to the right cell."""
