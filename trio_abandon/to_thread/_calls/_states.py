"""The states of a `Call`, and its methods that move it between them.

::

  enter()         admit()           work()         worker ends         take()
  ------> WAITING ------> ADMITTED -------> RUNNING ---------> FINISHED -----> CLOSED
             |               |               |   ^                |              ^
             +-------+-------+     abandon() |   | resume()       | abandon()    |
                     | abandon(),            v   |                v              |
                     v withdraw()          ABANDONED ---------> CLEANING --------+
                   CLOSED                           worker ends          hooks end
"""

from __future__ import annotations

import enum


class State(enum.Enum):
    #: It has no slot yet.
    WAITING = enum.auto()
    #: It has a slot, and its worker has yet to begin.
    ADMITTED = enum.auto()
    #: The worker is in the function, and a caller waits for it.
    RUNNING = enum.auto()
    #: The result is there for the caller to take.
    FINISHED = enum.auto()
    #: The worker is in the function, and the caller has left.
    ABANDONED = enum.auto()
    #: The function has ended, and the result's disposal or a hook has not.
    CLEANING = enum.auto()
    #: No thread works for it any more.
    CLOSED = enum.auto()


WAITING, ADMITTED, RUNNING, FINISHED, ABANDONED, CLEANING, CLOSED = State
