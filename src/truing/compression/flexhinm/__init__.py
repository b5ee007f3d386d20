"""FlexHiNM: dense, N:M and pruned vectors in one regular layout."""
