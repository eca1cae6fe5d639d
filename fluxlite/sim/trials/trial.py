"""The base of every trial. To add one, write a subclass and name it in `registry.py`."""

import inspect
from collections.abc import Callable
from contextlib import ExitStack
from random import Random
from typing import Any, ClassVar, TypeVar
from unittest.mock import patch

from fluxlite.broker.virtual import VirtualBroker
from fluxlite.messages import Message
from fluxlite.sim.eventlogs.history import Violation

Move = TypeVar("Move", bound=Callable[[Any], object])
Note = Callable[[str], object]

MOST_STEPS = 50_000


class Broken(BaseException):
    """It is no `Exception`, so that the code on trial cannot contain it."""

    def __init__(self, invariant: str, text: str) -> None:
        self.violation = Violation(invariant, text)


def expect(invariant: str, what: str, found: object, due: object) -> None:
    if found != due:
        raise Broken(invariant, f"{what}: {found!r}, and not {due!r}")


def move(weight: float) -> Callable[[Move], Move]:
    """Marks a method as something that may happen next."""

    def mark(method: Move) -> Move:
        vars(method)["weight"] = weight
        return method

    return mark


class Trial:
    """All chance comes from `random`, which starts afresh at each move, so that moves can be left out."""

    moves: ClassVar[int]  # In one trial.
    per_seed: ClassVar[float]  # On average, among the seeds of its area.

    def __init__(self, random: Random, note: Note | None, at_exit: ExitStack) -> None:
        self.random = random
        self.note = note
        self._at_exit = at_exit
        self._moves = [each for _, each in inspect.getmembers(type(self)) if hasattr(each, "weight")]
        self.weights = {each.__name__: each.weight * random.choice([0.3, 1, 1, 2]) for each in self._moves}

    def chance(self, chance: float) -> bool:
        return self.random.random() < chance

    def shrink(self, constant: str, size: float) -> None:
        """Make one of the product's bounds small enough to be met, for this trial."""
        self._at_exit.enter_context(patch(f"fluxlite.{constant}", size))

    def act(self) -> str:
        """Make a move, and return its name."""
        [chosen] = self.random.choices(self._moves, list(self.weights.values()))
        if self.note:
            self.note(f"MOVE {chosen.__name__}")
        chosen(self)
        return str(chosen.__name__)

    def play(self) -> None:
        """Take one move, and check what came of it."""
        self.act()

    def finish(self) -> None:
        """Bring all to an end, and check that nothing is left."""


class WatchedBroker(VirtualBroker):
    """It tells of each message as that is sent, and of each step."""

    def __init__(self, posted: Callable[[Message], object], note: Note | None, **place: Any) -> None:
        super().__init__(**place)
        self.stepped: Callable[[], object] = lambda: None
        self._posted = posted
        self._note = note
        self._steps = 0

    def post(self, message: Message) -> None:
        if self._note:
            self._note(repr(message))
        self._posted(message)
        super().post(message)

    def step(self) -> bool:
        if not super().step():
            return False
        self._steps += 1
        if self._steps > MOST_STEPS:
            raise Broken("progress", "the broker never comes to rest")
        self.stepped()
        return True
