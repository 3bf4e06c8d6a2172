"""Which preprocessing tasks each session needs, and the files that each task reads."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from regpipe.core.progress import logger
from regpipe.data.cohort import MAP_COLUMNS, SessionRecord, Subject
from regpipe.data.identifiers import to_bids_label
from regpipe.data.options import Options
from regpipe.data.quality import QualityIssue
from regpipe.errors import InputError
from regpipe.io.selection import split_selection
from regpipe.pipeline.jobs import SessionJob, SessionStep
from regpipe.preprocessing.segmentation.segmenters import select_segmenters
from regpipe.preprocessing.segmentation.tissue.labels import TISSUE_TOOLS

_IMAGES = {"atropos": "ants", "fast": "fsl", "hd-bet": "segmenters", "nnunet": "segmenters", "hd-glio": "hd-glio"}


@dataclass(frozen=True)
class SessionPlan:
    """One session's `jobs` by step. `label` and `session_count` are its subject's."""

    tag: str
    label: str
    session_count: int
    jobs: dict[SessionStep, SessionJob]


class SessionPlanner:
    """Gives each task only the files that it reads, so that a change reruns only the tasks that depend on it.

    Attributes:
        tools: The external tools that the jobs need.
        images: Their containers.
    """

    def __init__(
        self,
        records: Sequence[SessionRecord],
        options: Options,
        contrasts: Sequence[str],
        required_contrasts: Collection[str],
        corrections: Mapping[SessionRecord, Mapping[str, Path]],
    ) -> None:
        """`contrasts` are read for registration. A session is excluded if one of `required_contrasts` is unusable."""
        _check_contrasts(records, options.contrasts)
        self._options, self._contrasts, self._required_contrasts = options, contrasts, tuple(required_contrasts)
        self._segmenters = select_segmenters(options.models, options.tumor_model)
        self._issues: dict[SessionRecord, QualityIssue] = {}
        counts = Counter(record.subject for record in records)
        self.plans = [self._plan_session(r, corrections.get(r, {}), counts[r.subject]) for r in records]

        jobs = [job for plan in self.plans for job in plan.jobs.values()]
        self.images = {job.image for job in jobs}
        used_segmenters = [s for s in self._segmenters if any(job.segmenter == s.name for job in jobs)]
        for segmenter in used_segmenters:
            segmenter.check_model()
        tissue_tools = [TISSUE_TOOLS[options.tissue]] if options.tissue in TISSUE_TOOLS else []
        self.tools = [*tissue_tools, *(segmenter.tool for segmenter in used_segmenters)]
        if self._issues:
            logger.warning("Scans that get no tumor mask, as they lack a contrast: %d", len(self._issues))

    def get_issues(self, subject: Subject) -> list[QualityIssue]:
        return [self._issues[record] for record in subject.records if record in self._issues]

    def _plan_session(self, record: SessionRecord, corrections: Mapping[str, Path], session_count: int) -> SessionPlan:
        paths = record.paths | {f"{kind}_mask": path for kind, path in corrections.items()}
        label, options = to_bids_label(record.subject), self._options
        tag = f"{label} {to_bids_label(record.session)}"

        def build_job(step: SessionStep, columns: Iterable[str], settings: Options, tool: str = "") -> SessionJob:
            inputs = {column: split_selection(paths[column]) for column in columns if column in paths}
            files = {column: str(file) for column, (file, _) in inputs.items()}
            return SessionJob(
                tag=tag,
                image=_IMAGES.get(tool, "cpu"),
                files=files,
                subject=record.subject,
                session=record.session,
                step=step,
                options=replace(settings, contrasts=tuple(filter(files.__contains__, self._required_contrasts))),
                primary_column=record.primary_column,
                corrected_masks=tuple(kind for kind in corrections if f"{kind}_mask" in files),
                selections={column: names for column, (_, names) in inputs.items() if names},
            )

        jobs = []
        for segmenter in (segmenter for segmenter in self._segmenters if f"{segmenter.mask}_mask" not in paths):
            if cause := segmenter.explain_missing_contrasts(paths):
                self._issues[record] = QualityIssue("segmentation", cause, session=record.session)
                continue
            columns = [record.primary_column, *segmenter.contrasts, "brain_mask"]
            job = build_job(segmenter.mask, columns, options.select("device"), segmenter.name)
            jobs.append(replace(job, segmenter=segmenter.name, files=job.files | {"model": str(segmenter.directory)}))

        segments_tissue = options.tissue != "none" and "labels" not in paths
        masks = ("brain_mask", "tumor_mask", "labels")
        columns = [record.primary_column, *masks, "landmarks", *MAP_COLUMNS, *self._contrasts]
        scheme = (record.label_scheme or options.label_scheme) if "tumor_mask" in paths else None
        dose = (record.prescribed_dose or options.prescribed_dose) if "dose" in paths else None
        if "dose" in paths and not dose:
            raise InputError(
                f"subject {record.subject!r}, session {record.session!r}: has a dose map, so it needs "
                "--prescribed_dose or the column prescribed_dose"
            )
        settings = options.select("space", label_scheme=scheme, prescribed_dose=dose)
        jobs.append(build_job("preprocess", [*columns, "t1"] if segments_tissue else columns, settings))
        if segments_tissue:
            jobs.append(build_job("tissue", [], options.select("tissue"), options.tissue))
        return SessionPlan(tag, label, session_count, {job.step: job for job in jobs})


def _check_contrasts(records: Sequence[SessionRecord], contrasts: Sequence[str]) -> None:
    lines = [f"--contrasts: no scan has {name}" for name in contrasts if not any(name in r.paths for r in records)]
    lines = lines or [
        f"--contrasts: subject {record.subject!r}, session {record.session!r} has none of {', '.join(contrasts)}"
        for record in records
        if contrasts and record.paths.keys().isdisjoint(contrasts)
    ]
    if lines:
        raise InputError("\n".join(lines))
