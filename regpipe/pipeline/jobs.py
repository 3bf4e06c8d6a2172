"""The jobs that Nextflow passes to its tasks, as JSON on standard input.

`-resume` hashes a job, so each holds what determines its result and nothing else: its `options` are a selection.
Identifiers reach a task only through its job; paths and commands contain their labels. Nextflow fills in the fields
that depend on earlier tasks, which therefore have defaults.
"""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, Self

import msgspec

from regpipe.data.cohort import Subject
from regpipe.data.contrasts import PRIMARY_CONTRAST
from regpipe.data.grouping.groups import Grouping, build_groups
from regpipe.data.grouping.rules import GroupingRules
from regpipe.data.identifiers import to_bids_label
from regpipe.data.options import GroupOutputs, Options
from regpipe.training.config import TrainingConfig

SessionStep = Literal["brain", "tumor", "preprocess", "tissue"]


@dataclass(frozen=True, kw_only=True)
class Job:
    """`tag` names the task in logs, `image` is its container, and `files` are staged for it, by name."""

    tag: str = ""
    image: str = "cpu"
    files: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class SurveyJob(Job):
    """`options` are those that Nextflow was given, as text. `source_digest` is that of the package beside it."""

    options: dict[str, str]
    source_digest: str | None = None


@dataclass(frozen=True, kw_only=True)
class PlanJob(SurveyJob):
    """What Nextflow knows and a task in a container cannot see.

    Attributes:
        real_paths: Of the files that the samplesheet names; None for one that cannot be read.
        corrections: The files in the output directory's corrections/.
        on_gpu_nodes: Whether the tasks that benefit from a GPU get one, and the others none.
        in_containers: Whether the images provide the external tools.
    """

    real_paths: dict[str, str | None]
    corrections: list[Path]
    outdir: Path
    on_gpu_nodes: bool
    in_containers: bool


@dataclass(frozen=True, kw_only=True)
class SessionJob(Job):
    """A step on one session.

    Attributes:
        corrected_masks: The kinds of mask in `files` that the user corrected.
        selections: The structures that the samplesheet selects in `files`, by column.
    """

    subject: str
    session: str
    step: SessionStep
    options: Options
    primary_column: str = PRIMARY_CONTRAST
    corrected_masks: tuple[str, ...] = ()
    selections: dict[str, tuple[str, ...]] = field(default_factory=dict)
    segmenter: str | None = None


@dataclass(frozen=True)
class SessionGroup:
    """`is_interval` is whether the group has all sessions of its interval, so that GROWTH registers it."""

    name: str
    sessions: list[str]
    is_interval: bool = False


@dataclass(frozen=True, kw_only=True)
class SubjectJob(Job):
    """A job on one subject's sessions. Nextflow scales its memory request by `session_count`."""

    subject: str = ""
    label: str = ""
    session_count: int = 0
    options: Options


@dataclass(frozen=True, kw_only=True)
class AlignJob(SubjectJob):
    """Both the input and the output of ALIGN, which adds the quality issues and regroups the sessions that pass.

    Attributes:
        sources: `Session.sources` by session, once the sessions are aligned.
        measurements, spacing_factors: Those of `Session`, by session.
        fingerprints: Those of the aligned sessions' primary images.
    """

    history: Subject
    rules: GroupingRules
    groups: list[SessionGroup]
    sources: dict[str, dict[str, str]] = field(default_factory=dict)
    measurements: dict[str, dict[str, float]] = field(default_factory=dict)
    spacing_factors: dict[str, tuple[float, ...]] = field(default_factory=dict)
    fingerprints: list[str] = field(default_factory=list)

    @classmethod
    def from_subject(cls, subject: Subject, rules: GroupingRules, options: Options, **fields: Any) -> Self:
        grouping, label = build_groups([subject], rules), to_bids_label(subject.identifier)
        intervals = {interval.name for interval in grouping.intervals}
        records = [replace(record, paths={}, label_scheme=None, prescribed_dose=None) for record in subject.records]
        return cls(
            tag=label,
            subject=subject.identifier,
            label=label,
            session_count=len(grouping.records),
            options=options,
            history=replace(subject, records=records),
            rules=rules,
            groups=[SessionGroup(group.name, group.sessions, group.name in intervals) for group in grouping.groups],
            **fields,
        )

    def build_grouping(self) -> Grouping:
        return build_groups([self.history], self.rules)


@dataclass(frozen=True, kw_only=True)
class GrowthJob(SubjectJob):
    """With `is_review`, only the page is written, with the masks and the linear alignment.

    `groups` are those that are intervals. Their results form a batch, in out/batch/.
    """

    is_review: bool
    groups: list[SessionGroup] = field(default_factory=list)
    group_outputs: GroupOutputs = "compact"


@dataclass(frozen=True, kw_only=True)
class RegisterJob(SubjectJob):
    method: str
    group_outputs: GroupOutputs = "compact"
    groups: list[SessionGroup] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class TrainJob(Job):
    """`splits` are by subject. Checkpoints go below `run_directory`, where a retried task finds them."""

    method: str
    config: TrainingConfig
    options: Options
    reads_native_images: bool
    splits: dict[str, str] = field(default_factory=dict)
    run_directory: str = ""


@dataclass(frozen=True, kw_only=True)
class TaskFailure:
    """A task that Nextflow saw fail. `path_names` replace the paths in `error`. The later fields are its job's."""

    step: str
    status: int | None
    error: str
    path_names: dict[str, str] = field(default_factory=dict)
    subject: str = ""
    session: str = ""
    method: str = ""
    groups: list[SessionGroup] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class CollectJob(Job):
    failures: list[TaskFailure]
    versions: dict[str, Any]


def encode_json(value: object) -> bytes:
    return msgspec.json.encode(value, enc_hook=str)


def decode_json[Value](text: bytes, value_type: type[Value]) -> Value:
    return msgspec.json.decode(text, type=value_type, dec_hook=construct_path)


def construct_path(path_type: type[Path], text: str) -> Path:
    """msgspec's hook for the only type in a job that it does not know."""
    return path_type(text)
