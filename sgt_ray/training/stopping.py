"""Ending a run early, at a signal or at its time limit, without losing a step."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple


class StopReason(IntEnum):
    """A reason to stop. Of several that the ranks have, the highest counts."""

    TIME_LIMIT = 1
    CTRL_C = signal.SIGINT.value
    SIGTERM = signal.SIGTERM.value

    @property
    def cause(self) -> str:
        return {"TIME_LIMIT": "`time_limit`", "CTRL_C": "Ctrl-C"}.get(self.name, self.name)

    @property
    def exit_status(self) -> int:
        """A shell's, for a signal. The time limit was asked for, and so is no failure."""
        return 0 if self is StopReason.TIME_LIMIT else 128 + self

    def how_to_go_on(self, step: int, steps: int) -> str:
        return (
            f"{self.cause} stopped the run after step {step:,} of {steps:,}, which is saved. "
            "Run the same command to go on."
        )

    def pass_on(self) -> None:
        """Give a program the signal that it was spared."""
        if self is StopReason.CTRL_C:
            raise KeyboardInterrupt
        if self is StopReason.SIGTERM:
            raise SystemExit(self.exit_status)


class Outcome(NamedTuple):
    """This is how a run ended."""

    remarks: list[str]
    """For a summary."""
    stopped_by: StopReason | None = None


@dataclass
class Stop:
    """A stop is asked for at any time, and takes effect when the step is done."""

    deadline: float
    """By `time.time`."""
    asked: StopReason | None = None
    is_training: bool = False
    """Until then there is nothing to lose, and a signal ends the process at once."""
    forward: Callable[[StopReason], None] | None = None
    """What passes a signal on, where other processes train."""

    def begin_training(self) -> None:
        self.is_training = True

    def reason(self) -> StopReason | None:
        return self.asked or (StopReason.TIME_LIMIT if time.time() >= self.deadline else None)

    @contextmanager
    def on_signals(self, note: Callable[[str], None]) -> Iterator[None]:
        """A second Ctrl-C ends it at once. A second SIGTERM does not: launchers repeat theirs."""

        def handle(number: int, frame: object) -> None:
            reason = StopReason(number)
            if not self.is_training:
                note(f"{reason.cause} stopped the run as it started. Run the same command again.")
                reason.pass_on()
            if self.asked is reason is StopReason.CTRL_C:
                raise KeyboardInterrupt
            if not self.asked:
                again = (
                    " Press it again to quit without that." if reason is StopReason.CTRL_C else ""
                )
                note(f"{reason.cause}: finishing the step, and saving.{again}")
            self.asked = reason
            if self.forward:
                self.forward(reason)

        is_ours = threading.current_thread() is threading.main_thread()
        numbers = [signal.SIGINT, signal.SIGTERM] if is_ours else []
        before = {number: signal.getsignal(number) for number in numbers}
        taken = [number for number in numbers if before[number] not in (None, signal.SIG_IGN)]
        for number in taken:
            signal.signal(number, handle)
        try:
            yield
        finally:
            for number in taken:
                signal.signal(number, before[number])
