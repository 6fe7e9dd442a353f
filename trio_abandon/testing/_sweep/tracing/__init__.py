"""Following each `trio.Cancelled`, to find the code that swallowed one."""
