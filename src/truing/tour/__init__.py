"""`truing demo`: tiny subjects with planted faults, and the real commands that find and repair them."""
