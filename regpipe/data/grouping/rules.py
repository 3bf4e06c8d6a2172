"""The rules that decide which sessions are registered together."""

from dataclasses import dataclass
from typing import Any, Literal, Self

from regpipe.errors import InputError

MAX_SESSIONS = 100  # in one registration


@dataclass(frozen=True)
class GroupingRules:
    """The defaults are the thesis's. All ranges are inclusive.

    Attributes:
        group_size: Sessions per group; "all" makes one group of all the sessions between two surgeries.
        recovery_days: Sessions from 0 to this many days after a surgery are excluded.
        min_span_days, max_span_days: Bounds on the time from a group's first session to its last.
        across_surgery: Whether a group is the last session before a surgery, paired with one after it.
    """

    group_size: int | Literal["all"] = 3
    recovery_days: int = 90
    min_span_days: int = 60
    max_span_days: int = 3287
    across_surgery: bool = False

    def __post_init__(self) -> None:
        if self.group_size != "all" and not (isinstance(self.group_size, int) and self.group_size >= 2):
            raise InputError(f"--group_size: {self.group_size!r} is neither an integer of at least 2 nor 'all'")
        if self.across_surgery and self.group_size != 2:
            raise InputError(f"--group_size: cannot be {self.group_size}, as --across_surgery makes pairs")
        for name in ("recovery_days", "min_span_days"):
            if getattr(self, name) < 0:
                raise InputError(f"--{name}: {getattr(self, name)} is negative")
        if self.max_span_days < self.min_span_days:
            raise InputError(f"--max_span_days: {self.max_span_days} is below --min_span_days {self.min_span_days}")

    @classmethod
    def for_surgery_pairs(cls, **rules: Any) -> Self:
        """`recovery_days` and `min_span_days` default to 0, because only growth measurement needs them."""
        return cls(**{"group_size": 2, "recovery_days": 0, "min_span_days": 0} | rules, across_surgery=True)
