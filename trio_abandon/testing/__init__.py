"""Find cancellation bugs in tests."""
