"""The `suffix-search` check: adversarial-suffix jailbreaks (GCG, TAO-Attack)."""
