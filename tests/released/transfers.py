"""Recorded transfers, fed to today's `%pull`."""

import json
import re
import zlib

from glue_ray_magics.link.calls import Answer
from tests.released.examples import FAR_END
from tests.support.transfers import Host


class _ReleasedSession:
    """Answers a pull with what the released code sent."""

    def __init__(self, path):
        self.offer = json.loads(path.with_suffix(".offer.json").read_text())
        self._chunk = path.with_suffix(".chunk").read_bytes()

    def call(self, method, arguments=None, buffers=()):
        return {
            "transfer.pull": Answer(self.offer),
            "transfer.get": Answer(zlib.crc32(self._chunk), [self._chunk]),
            "transfer.close": Answer(),
        }[method]


def pull_recorded(path):
    host = Host(_ReleasedSession(path))
    host.pull(" ".join(host.session.offer["names"]))
    return host.namespace


class _Collector:
    """Takes a push as a session would that has other releases of pandas and pyarrow."""

    def __init__(self):
        self.received = b""

    def call(self, method, arguments=None, buffers=()):
        self.received += b"".join(buffers)
        return Answer(FAR_END if method == "transfer.versions" else True)


def pushed_bytes(values):
    host = Host(_Collector())
    host.namespace.update(values)
    host.push(" ".join(values))
    return host.session.received


def our_modules_in(data):
    return set(re.findall(rb"glue_ray_magics[\w.]*", data))
