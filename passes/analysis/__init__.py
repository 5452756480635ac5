"""Facts about values that rewrites can rely on."""
