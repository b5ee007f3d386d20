"""The `tasks` check: does the model still do its job, on the user's own cases with their expected answers?"""
