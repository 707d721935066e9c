"""Reads a kernel's memory from /proc, so only on Linux."""

# After this cell, `memory("VmHWM") - at_rest` is the most that the kernel has grown by.
MEMORY = """
def memory(field):
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) * 1024 for line in status if line.startswith(field))
with open("/proc/self/clear_refs", "w") as control:
    control.write("5")  # starts the peak anew
at_rest = memory("VmRSS")
"""
