"""The subjects: choices of policy, with a reward for each stakeholder."""
