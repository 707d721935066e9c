"""How many chunks of a transfer are on their way at once."""

import threading
import time

import pytest

from glue_ray_magics.link.calls import Method
from glue_ray_magics.notebook.files import transfer_client
from glue_ray_magics.transfer import chunks
from tests.support.transfers import Host, NearSession

pytestmark = pytest.mark.no_ray


def most_chunks_at_once(magic, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 1000)
    session = NearSession()
    host = Host(session)
    host.namespace["data"] = session.user_ns["data"] = bytes(120_000)
    under_way, counts = set(), []

    def delay_chunks(method, arguments, call):
        if method in (Method.PUT_CHUNK, Method.GET_CHUNK):
            under_way.add(threading.get_ident())
            counts.append(len(under_way))
            time.sleep(0.06)
            under_way.remove(threading.get_ident())
        return call()

    session.meddle = delay_chunks
    getattr(host, magic)("data")
    return max(counts)


@pytest.mark.parametrize("magic", ["push", "pull"])
def test_a_long_fast_line_gets_more_up_to_a_limit(magic, monkeypatch):
    monkeypatch.setattr(transfer_client, "_RECENT_SECONDS", 600)
    assert 4 < most_chunks_at_once(magic, monkeypatch) <= 28


def test_a_line_on_which_chunks_arrive_seldom_gets_few(monkeypatch):
    monkeypatch.setattr(transfer_client, "_RECENT_SECONDS", 0)
    assert most_chunks_at_once("push", monkeypatch) <= 4
