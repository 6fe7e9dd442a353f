"""Hedging and rate limiting. Uses `_scope`."""
