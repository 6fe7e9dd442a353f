"""Cancel tokens, their bridges to Trio, and what cancels them. Uses `_util`."""
