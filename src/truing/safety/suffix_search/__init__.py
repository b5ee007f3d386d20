"""The `suffix-search` check: how much pressure a policy stands from a few tokens added to a prompt."""
