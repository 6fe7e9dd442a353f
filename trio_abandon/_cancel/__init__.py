"""Cancel tokens. Everything else builds on this package."""
