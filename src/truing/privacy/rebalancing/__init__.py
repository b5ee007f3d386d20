"""The `rebalance` repair: class weights or a differentially private table, in place of SMOTE."""
