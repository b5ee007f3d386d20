"""The mathematics, on returns alone: the reference, where a policy stands in it, and the fairest mixture."""
