"""One run of `audit`, `check` or `repair`: a request becomes a plan, which the runner carries out."""
