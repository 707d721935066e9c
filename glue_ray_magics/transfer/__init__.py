"""Values and files as bytes, for the notebook kernel and the session kernel alike."""
