"""The `personalize` repair: CDRA (Li et al., ICLR 2026), in four stages."""
