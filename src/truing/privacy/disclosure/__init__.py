"""Disclosure risk of a released table: copies, membership inference, singling out, linkability and inference."""
