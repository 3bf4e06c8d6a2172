"""Summarizing what happened to each session and group of a run, for the methods paragraph."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from regpipe.core.version import __version__
from regpipe.data.methods import METHODS
from regpipe.data.quality import find_error
from regpipe.pipeline.jobs import AlignJob, TaskFailure
from regpipe.pipeline.planning.plan import Plan
from regpipe.pipeline.tasks.outputs import BatchOutput, GrowthOutput
from regpipe.report.provenance import RunProvenance, SessionCounts, TrainingProvenance


def build_run_provenance(
    plan: Plan,
    subjects: Sequence[AlignJob],
    batches: Sequence[BatchOutput],
    growths: Sequence[GrowthOutput],
    failures: Sequence[TaskFailure],
) -> RunProvenance:
    """`subjects` are the latest state of each of `plan.subjects`."""
    methods: dict[str, dict[str, object]] = {}
    contrast_counts: defaultdict[str, Counter[tuple[str, ...]]] = defaultdict(Counter)
    for batch in batches:
        for provenance in batch.finished.values():
            methods[batch.method] = {key: value for key, value in provenance.items() if key != "contrasts"}
            contrast_counts[batch.method][tuple(provenance["contrasts"])] += 1

    unscored = {(batch.method, batch.training_subject) for batch in batches if batch.training_subject}
    jobs = [method.training for method in plan.methods if method.training]
    failed_methods = {task.method for task in failures if task.step == "TRAIN"}
    splits = [planned.split for planned, subject in zip(plan.subjects, subjects, strict=True) if subject.groups]
    sources = [session for subject in subjects for session in subject.sources.values()]
    return RunProvenance(
        __version__,
        subjects[0].rules,
        methods,
        {kind: Counter(s[kind] for s in sources if kind in s) for kind in ("brain", "tumor", "labels")},
        plan.contrasts,
        growth_method="solver" if any(growth.rows for growth in growths) else None,
        preprocess_only=plan.growth.is_review,
        sessions=_count_sessions(subjects),
        screening=subjects[0].options.screening,
        group_contrasts={method: counts.most_common() for method, counts in contrast_counts.items()},
        trained={
            job.method: TrainingProvenance(
                job.config.epochs, job.config.seed, bool(job.files or METHODS[job.method].shipped_weights)
            )
            for job in jobs
            if job.method not in failed_methods
        },
        split_counts=Counter(filter(None, splits)) if jobs else {},
        unscored_counts=Counter(method for method, _ in sorted(unscored)),
    )


def _count_sessions(subjects: Sequence[AlignJob]) -> SessionCounts:
    fields = {"bias_correction": "uncorrected", "template": "unfitted", "contrast": "incomplete"}  # by check
    counts: Counter[str] = Counter()
    for subject in subjects:
        for record in subject.history.records:
            issues = subject.history.get_issues(record.session)
            if error := find_error(issues):
                counts["failed" if error.check == "preprocessing" else "rejected"] += 1
            elif record.session in subject.sources:
                counts.update({"used", *(fields[issue.check] for issue in issues if issue.check in fields)})
    return SessionCounts(**counts)
