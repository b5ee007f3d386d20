"""Grading replies without another model: against a policy, against control prompts, and against chance."""
