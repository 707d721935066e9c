"""The cells of the recorded conversation, which `%stop_session` then ends."""

CELLS = (
    "%number_of_workers 1\n%session_id_prefix released",
    "print('hello')\n6 * 7",
    '%%tags\n{"team": "vision"}',
    "%keep_session",
    "%status",
    "%%local\nsent = bytes(range(8))",
    "%push sent",
    "back = sent[::-1]",
    "%pull back",
    "%pull missing",
)
