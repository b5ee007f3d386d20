"""Knowledge Externalization (Li et al., ICLR 2026): reversible unlearning with external memory tokens."""
