"""The cluster's side: the agent, the session kernel and embedded nodes. Runs on Python 3.9."""
