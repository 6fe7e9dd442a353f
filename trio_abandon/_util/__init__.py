"""Checks, logging, and the hooks for Ctrl-C, exit and fork. Uses nothing of ours."""
