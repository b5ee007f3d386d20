"""Graphs with labelled nodes: arrays, a pair of tables, an OGB folder, or PyG's `Data`."""
