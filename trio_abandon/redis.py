"""Rate limits and cancel tokens that several processes share, through Redis.

Needs the extra: ``pip install 'trio_abandon[redis]'``.
"""

try:
    import coredis  # noqa: F401
except ImportError as _missing:
    raise ImportError(
        "trio_abandon.redis needs coredis: pip install 'trio_abandon[redis]'"
    ) from _missing

from ._redis._limiter import SharedRateLimiter
from ._redis._tokens import SharedTokens as SharedTokens  # for annotations
from ._redis._tokens import open_shared_tokens

__all__ = ["SharedRateLimiter", "open_shared_tokens"]
