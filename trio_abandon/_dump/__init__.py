"""`dump()`: a snapshot of what is running. Nothing else in the package uses this."""
