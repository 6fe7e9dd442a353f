"""The hedged transport and the ASGI middleware. Uses `_resilience`."""
