"""The standard streams, `input` and `print`. Uses `_streams`."""
