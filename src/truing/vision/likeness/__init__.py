"""Whether a classifier errs as people do, and low-pass filters that bring it closer."""
