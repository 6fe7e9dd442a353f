"""The hedged transport for httpx and httpx2. Uses `_resilience`."""
