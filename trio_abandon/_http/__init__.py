"""The hedged transport. Uses `_resilience`."""
