"""Human-like behaviour over several turns, after AnthroBench (Ibrahim et al., 2026)."""
