"""Whether a released table gives its real records away. Nothing here imports torch."""
