"""``interrupt_sockets``: freeing a worker that waits on a socket.

`_wrappers` routes a worker's socket calls to its `_watch`, which decides when one is
interrupted. `_connections` does what that takes to a socket, and `_linux` finds the
connection of a worker that waits in C, where no wrapper sees it.
"""
