"""The states of a session as its notebook sees them, and the legal moves between them."""

from __future__ import annotations

from enum import Enum, auto


class State(Enum):
    """Where a `Session` is in its life. The last three are final."""

    NEW = auto()
    STARTING = auto()
    READY = auto()
    STOPPING = auto()
    STOPPED = auto()
    DETACHED = auto()  # it runs on without this notebook
    LOST = auto()


class Event(Enum):
    """What moves a `Session` from one state to the next."""

    START = auto()
    STARTED = auto()
    STOP = auto()
    STOPPED = auto()
    STOP_FAILED = auto()
    DETACH = auto()
    LOSE = auto()


TRANSITIONS: dict[State, dict[Event, State]] = {
    State.NEW: {Event.START: State.STARTING},
    State.STARTING: {Event.STARTED: State.READY, Event.LOSE: State.LOST},
    State.READY: {
        Event.STOP: State.STOPPING,
        Event.DETACH: State.DETACHED,
        Event.LOSE: State.LOST,
    },
    # A session whose stop failed may still be running, and billed, so it can be stopped again.
    State.STOPPING: {Event.STOPPED: State.STOPPED, Event.STOP_FAILED: State.READY},
    State.STOPPED: {},
    State.DETACHED: {},
    State.LOST: {},
}


def allows(state: State, event: Event) -> bool:
    return event in TRANSITIONS[state]


def move(state: State, event: Event) -> State:
    if not allows(state, event):
        raise RuntimeError(f"A session that is {state.name} cannot take the event {event.name}")
    return TRANSITIONS[state][event]
