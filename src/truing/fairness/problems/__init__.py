"""The subjects: multi-objective decision problems, with a reward for each stakeholder."""
