"""Blocking files and iterators as Trio streams and channels. Uses `_calls`."""
