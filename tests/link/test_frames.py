import contextlib
import struct

import pytest
from hypothesis import given
from hypothesis import strategies as st

from glue_ray_magics.link.frames import MAX_FRAME_BYTES, BadFrame, Frame
from glue_ray_magics.link.messages import Message
from tests.support.frames import decode_frame

pytestmark = pytest.mark.no_ray

plain = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=8,
)
frames = st.builds(Frame, st.text(), st.dictionaries(st.text(), plain), st.lists(st.binary()))


@given(frames)
def test_a_frame_comes_back_as_it_went(frame):
    assert decode_frame(frame.encode()) == frame


@given(frames, st.data())
def test_a_frame_that_is_cut_short_is_refused(frame, data):
    encoded = frame.encode()
    with pytest.raises(BadFrame):
        decode_frame(encoded[: data.draw(st.integers(0, len(encoded) - 1))])


@given(frames, st.data())
def test_damage_gives_a_well_formed_frame_or_bad_frame(frame, data):
    damaged = bytearray(frame.encode())
    damaged[data.draw(st.integers(0, len(damaged) - 1))] ^= data.draw(st.integers(1, 255))
    with contextlib.suppress(BadFrame):
        read = decode_frame(damaged)
        assert (type(read.kind), type(read.body)) == (str, dict)


def test_another_version_is_named():
    with pytest.raises(BadFrame, match="version 2"):
        decode_frame(b"GR\x02" + Frame("any").encode()[3:])


def test_an_oversized_frame_is_refused_before_it_is_read():
    with pytest.raises(BadFrame, match="larger than"):
        decode_frame(struct.pack("!2sBHII", b"GR", 1, 1, 2, MAX_FRAME_BYTES))


def test_a_message_survives_its_frame():
    message = Message.create("iopub", "comm_msg", {"text": "é"}, {"msg_id": "parent"})
    message.buffers = [b"\x00"]
    back = Message.from_frame(decode_frame(message.to_frame().encode()))
    assert (back.content(), back.parent_id, back.buffers) == ({"text": "é"}, "parent", [b"\x00"])
