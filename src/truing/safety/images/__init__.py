"""The `image-policy` check and the `guard-images` repair, after GuardAlign (Zhu et al., arXiv 2602.24027)."""
