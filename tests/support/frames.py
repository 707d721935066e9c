from glue_ray_magics.link.frames import BadFrame, read_frame


def decode_frame(data):
    """The one frame that `data` holds."""
    rest = memoryview(data)

    def take(size):
        nonlocal rest
        if size > len(rest):
            raise BadFrame("the frame is cut short")
        taken, rest = rest[:size], rest[size:]
        return taken

    frame = read_frame(take)
    if len(rest):
        raise BadFrame("bytes follow the frame")
    return frame
