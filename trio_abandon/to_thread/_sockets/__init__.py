"""``interrupt_sockets``: freeing a worker that is blocked on a socket."""
