"""From a cohort and its options to every job that is known before an image is opened."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from math import ceil
from pathlib import Path

from regpipe.core.tools import require_tools
from regpipe.data.cohort import SessionRecord, Subject
from regpipe.data.contrasts import CONTRASTS
from regpipe.data.grouping.groups import Grouping
from regpipe.data.methods import DEFAULT_METHOD, DEFAULT_PRESET, METHODS, MethodSpec
from regpipe.data.options import CohortOptions
from regpipe.data.quality import QualityIssue
from regpipe.pipeline.jobs import AlignJob, GrowthJob, PlanJob, RegisterJob, TrainJob
from regpipe.pipeline.planning.networks import NetworkPlan, assign_splits, plan_networks
from regpipe.pipeline.planning.session_jobs import SessionPlan, SessionPlanner
from regpipe.training.config import TrainingConfig

_RELATIVE_COST = {"quick": 1, "tuned": 5, "thesis": 20}  # a baseline's group takes seconds, minutes or hours


@dataclass(frozen=True)
class SubjectPlan:
    """`split` is None for a subject without a group."""

    job: AlignJob
    split: str | None


@dataclass(frozen=True)
class MethodPlan:
    """`job` is the part that all of a method's batches share. `kind` selects their Nextflow process.

    With `reuses_growth`, a group that is an interval needs no batch, because GROWTH solves the same problem.
    """

    kind: str
    batch_size: int
    job: RegisterJob
    training: TrainJob | None
    reuses_growth: bool = False


@dataclass(frozen=True)
class Plan:
    """`contrasts` are read, the primary one first. `images` are the containers, `issues` the inputs' warnings."""

    sessions: list[SessionPlan]
    subjects: list[SubjectPlan]
    methods: list[MethodPlan]
    growth: GrowthJob
    contrasts: list[str]
    images: list[str]
    issues: list[QualityIssue]


def build_plan(
    job: PlanJob,
    options: CohortOptions,
    config: TrainingConfig | None,
    subjects: Sequence[Subject],
    grouping: Grouping,
    corrections: Mapping[SessionRecord, Mapping[str, Path]],
    issues: Sequence[QualityIssue],
) -> Plan:
    """`config` is how to train, if at all. `corrections` are masks, by kind, that override all others."""
    networks, is_review = plan_networks(options, config, grouping), options.until == "preprocess"
    required = {*options.contrasts, *(name for plan in networks.values() for name in plan.required_contrasts)}
    available = {column for record in grouping.records for column in record.paths}
    primary = grouping.records[0].primary_column
    selected = required if options.contrasts else available
    contrasts = [primary, *(name for name in CONTRASTS if name in selected and name != primary)]
    planner = SessionPlanner(grouping.records, options, contrasts, required, corrections)
    specs = [METHODS[name] for name in options.methods]
    if not job.in_containers:
        require_tools([*planner.tools, *(spec.tool for spec in specs if spec.tool)])

    # A comparison is fair only if every method sees the same images.
    is_primary_only = any(_is_primary_only(spec, networks.get(spec.name), options.refine, primary) for spec in specs)
    group_contrasts = options.contrasts or ((primary,) if is_primary_only else ())
    methods = [
        _plan_method(spec, networks.get(spec.name), group_contrasts, options, job.on_gpu_nodes) for spec in specs
    ]
    has_growth_contrasts = group_contrasts == options.contrasts or contrasts == [primary]
    methods = [
        replace(
            method,
            job=replace(method.job, group_outputs=options.group_outputs),
            reuses_growth=has_growth_contrasts and method.job.method == DEFAULT_METHOD,
        )
        for method in methods
        if not is_review
    ]

    device = _select_solver_device(options, job.on_gpu_nodes)
    solver_options = options.select("contrasts", "preserve_tumor_volume", device=device)
    growth_options = options.select(methods=("affine",), device=device) if is_review else solver_options
    atlas = {"atlas": str(options.atlas)} if options.atlas and not is_review else {}
    splits, screening = assign_splits(grouping, config, options.test_share), options.select("screening")
    subjects = [subject.add_issues(planner.get_issues(subject)) for subject in subjects]
    return Plan(
        sessions=planner.plans,
        subjects=[
            SubjectPlan(AlignJob.from_subject(s, options.rules, screening), splits.get(s.identifier)) for s in subjects
        ],
        methods=methods,
        growth=GrowthJob(options=growth_options, is_review=is_review, group_outputs=options.group_outputs, files=atlas),
        contrasts=contrasts,
        images=sorted({"cpu", *planner.images, *(method.job.image for method in methods)}),
        issues=[*(issue for network in networks.values() for issue in network.issues), *issues],
    )


def _is_primary_only(spec: MethodSpec, network: NetworkPlan | None, refine: bool, primary: str) -> bool:
    if network:
        return not refine and network.required_contrasts in ((), (primary,))
    return spec.kind == "baseline"


def _plan_method(
    spec: MethodSpec,
    network: NetworkPlan | None,
    contrasts: tuple[str, ...],
    options: CohortOptions,
    on_gpu_nodes: bool,
) -> MethodPlan:
    method_options = {"methods": (spec.name,), "preserve_tumor_volume": options.preserve_tumor_volume}
    if spec.kind == "baseline":
        preset = options.preset or DEFAULT_PRESET
        job = RegisterJob(method=spec.name, image=spec.name, options=options.select(preset=preset, **method_options))
        return MethodPlan(spec.kind, ceil(options.batch_size / _RELATIVE_COST[preset]), job, None)
    if not network:
        device, contrasts = _select_solver_device(options, on_gpu_nodes), contrasts if spec.is_deformable else ()
        job = RegisterJob(
            method=spec.name, options=options.select(device=device, contrasts=contrasts, **method_options)
        )
        return MethodPlan(spec.kind, options.batch_size, job, None)

    contrasts = (*contrasts, *network.required_contrasts) if contrasts and options.refine else ()
    image, files = "cuda" if on_gpu_nodes else "cpu", {"weights": str(network.weights)} if network.weights else {}
    settings = options.select("device", "refine", contrasts=contrasts, **method_options)
    training = None
    if network.config:
        training = TrainJob(
            tag=spec.name,
            image=image,
            files=files,
            method=spec.name,
            config=network.config,
            options=options.select("device"),
            reads_native_images=spec.is_pairwise,
        )
    job = RegisterJob(method=spec.name, image=image, files=files, options=settings)
    return MethodPlan(spec.kind, options.batch_size, job, training)


def _select_solver_device(options: CohortOptions, on_gpu_nodes: bool) -> str:
    """The solver is too fast to be worth the wait in a GPU queue."""
    return "cpu" if on_gpu_nodes else options.device
