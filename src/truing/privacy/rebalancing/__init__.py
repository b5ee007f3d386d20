"""The `rebalance` repair: what to use in place of SMOTE."""
