"""Old names."""

from ._accept import Accept as Accept
from ._accept import check_accepted as check_accepted
from ._types import NOTHING as NOTHING
from ._types import Coro as Coro
