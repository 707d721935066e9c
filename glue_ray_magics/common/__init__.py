"""Small things for the notebook and the cluster alike. Runs on Python 3.9."""
