"""What a cohort's run did, for the methods paragraph."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from regpipe.data.contrasts import PRIMARY_CONTRAST
from regpipe.data.grouping.rules import GroupingRules


@dataclass(frozen=True)
class SessionCounts:
    """`used` sessions passed preprocessing and the checks. The last three fields count among those.

    Attributes:
        rejected: Excluded by a quality check.
        failed: Excluded because a task failed.
        uncorrected: N4 did not run.
        unfitted: The template fit failed.
        incomplete: A secondary contrast was dropped.
    """

    used: int = 0
    rejected: int = 0
    failed: int = 0
    uncorrected: int = 0
    unfitted: int = 0
    incomplete: int = 0


@dataclass(frozen=True)
class TrainingProvenance:
    """`max_epochs` is a limit, as training may stop early. A fine-tuned network started from existing weights."""

    max_epochs: int
    seed: int
    is_fine_tuned: bool


@dataclass(frozen=True)
class RunProvenance:
    """`version` is regpipe's.

    Attributes:
        methods: For each method that produced a result, the part of `Registration.provenance` that all groups share.
        sources: For "brain", "tumor" and "labels": the number of sessions with each value of `Session.sources`.
        contrasts: The contrasts that were read, the primary one first.
        growth_method: The method whose fields growth was measured with; None if it was not measured.
        group_contrasts: By method, each set of contrasts that it matched, with the number of those groups.
        trained: The networks that this run trained.
        split_counts: The number of subjects with a group in each split. Empty unless training was requested.
        unscored_counts: By method, the number of subjects that it registered but had been trained on.
    """

    version: str
    rules: GroupingRules
    methods: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    sources: Mapping[str, Mapping[str, int]] = field(default_factory=dict)
    contrasts: Sequence[str] = (PRIMARY_CONTRAST,)
    growth_method: str | None = None
    preprocess_only: bool = False
    sessions: SessionCounts = field(default_factory=SessionCounts)
    screening: bool = True
    group_contrasts: Mapping[str, Sequence[tuple[Sequence[str], int]]] = field(default_factory=dict)
    trained: Mapping[str, TrainingProvenance] = field(default_factory=dict)
    split_counts: Mapping[str, int] = field(default_factory=dict)
    unscored_counts: Mapping[str, int] = field(default_factory=dict)
