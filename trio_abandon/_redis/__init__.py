"""Limits and cancels across processes, on coredis. Uses `_resilience`."""
