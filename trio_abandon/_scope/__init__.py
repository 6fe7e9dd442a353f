"""Scopes: nurseries with a policy. Uses `_cancel`."""
