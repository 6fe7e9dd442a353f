"""``interrupt_sockets``: freeing a worker that is blocked on a socket.

`_watcher` visits each abandoned call's `_watch`. There `_search` finds its sockets,
`_bystanders` spares those that others need, and `_target` shuts the rest down. The
evidence is in Python's frames (`_frames`, `_next_use`, `_held`, `_helpers`), in what
Linux reports (`_procfs`) and in audit events (`_audit`).
"""
