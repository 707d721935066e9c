"""Prints each text that user `nobody` gets by asking TensorFlow for a file on loopback ports.

python second_user.py FILE PORT...
"""

import contextlib
import os
import pwd
import sys
import threading
import time

import tensorflow as tf

SECONDS = 8


def ask(path, port):
    with contextlib.suppress(tf.errors.OpError), tf.Graph().as_default():
        text = tf.compat.v1.Session(f"grpc://127.0.0.1:{port}").run(tf.io.read_file(path))
        os.write(1, text + b"\n")


if __name__ == "__main__":
    path, *ports = sys.argv[1:]
    # Loads what TensorFlow imports late, from folders that the other user may not be able to read.
    with tf.Graph().as_default():
        tf.compat.v1.Session().run(tf.io.read_file(path))
    nobody = pwd.getpwnam("nobody")
    os.setgroups([])
    os.setgid(nobody.pw_gid)
    os.setuid(nobody.pw_uid)
    assert not os.access(path, os.R_OK)
    for port in ports:
        threading.Thread(target=ask, args=(path, port), daemon=True).start()
    time.sleep(SECONDS)
    os._exit(0)  # A session waits for ever on a port that speaks another protocol.
