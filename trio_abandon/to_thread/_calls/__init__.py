"""One abandonable call, the limits on calls, and the ways to make one."""
