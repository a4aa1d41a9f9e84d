"""Changes to files that a careless check would miss."""

import os


def change_end(path):
    """Neither its size nor its modification time shows it."""
    status, data = path.stat(), path.read_bytes()
    path.write_bytes(data[:-3] + bytes([data[-3] ^ 1]) + data[-2:])
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
