"""`sweep_cancellation`: run a scenario once for each way to cancel it."""
