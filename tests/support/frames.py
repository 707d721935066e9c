from glue_ray_magics.link.frames import frame_in


def decode_frame(data):
    return frame_in(memoryview(data))
