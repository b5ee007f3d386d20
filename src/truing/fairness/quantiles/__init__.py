"""The mathematics, on returns alone: the reference distribution, a policy's quantiles, and the fairest mixture."""
