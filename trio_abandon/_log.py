"""The one logger. Users' text goes in with ``%r``, so it cannot forge a line."""

import logging

logger = logging.getLogger("trio_abandon")
