"""Checks, logging, side tasks, Ctrl-C, exit and fork. Uses nothing else of ours."""
