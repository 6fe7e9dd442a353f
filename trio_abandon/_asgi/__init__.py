"""The ASGI middleware. It imports no server, client or framework."""
