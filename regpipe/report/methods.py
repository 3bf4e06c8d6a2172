"""The methods paragraph, generated from a run's provenance."""

from collections.abc import Iterator, Mapping, Sequence

from regpipe.data.cohort import BUILT_IN_SOURCE
from regpipe.data.contrasts import CONTRAST_NAMES
from regpipe.data.grouping.rules import GroupingRules
from regpipe.data.methods import METHODS
from regpipe.report.page import format_count
from regpipe.report.provenance import RunProvenance, SessionCounts

_MASK_NOUNS = {"brain": "Brain masks", "tumor": "Tumor masks", "labels": "Tissue labels"}
_SOURCE_PHRASES = {
    "supplied": "supplied with the data",
    "corrected": "corrected manually",
    BUILT_IN_SOURCE: "estimated by regpipe",
}
_TOOLS = ("HD-BET", "HD-GLIO", "nnU-Net", "Atropos", "FAST")  # in lowercase, each is a key of REFERENCES


class _Citations:
    """Numbers references in the order of their first citation."""

    def __init__(self) -> None:
        self.numbers: dict[str, int] = {}

    def __call__(self, key: str | None) -> str:
        return f" [{self.numbers.setdefault(key, len(self.numbers) + 1)}]" if key else ""


def describe_methods(run: RunProvenance) -> tuple[str, list[str]]:
    """The paragraph, and the keys in `REFERENCES` of its citations, in the order of their numbers."""
    cite = _Citations()
    paragraph = " ".join([*_describe_preprocessing(run, cite), *_describe_registration(run, cite)])
    return paragraph, list(cite.numbers)


def _describe_preprocessing(run: RunProvenance, cite: _Citations) -> Iterator[str]:
    contrasts = _format_contrasts(run.contrasts)
    contrasts = contrasts[0].upper() + contrasts[1:]
    yield f"{contrasts} scans were processed with regpipe {run.version}, run by Nextflow{cite('nextflow')}."
    if run.contrasts[1:]:
        primary, count = _format_contrasts(run.contrasts[:1]), run.sessions.incomplete
        exception = f"; in {format_count(count, 'visit')}, one or more were unusable and omitted" if count else ""
        yield f"Within a visit, the other contrasts were aligned rigidly to the {primary} scan{exception}."
    for kind, noun in _MASK_NOUNS.items():
        if phrases := [
            f"{_describe_source(source, cite)} for {format_count(session_count, 'visit')}"
            for source, session_count in run.sources.get(kind, {}).items()
        ]:
            yield f"{noun} were {_format_list(phrases)}."
    if run.sessions.used:
        yield from _describe_normalization(run.sessions, cite)
    yield from _describe_screening(run)


def _describe_normalization(sessions: SessionCounts, cite: _Citations) -> Iterator[str]:
    def format_subset(omitted_count: int) -> str:
        return f"{sessions.used - omitted_count:,} of {format_count(sessions.used, 'visit')}"

    if sessions.uncorrected < sessions.used:
        yield f"Bias was corrected with N4{cite('n4')} in {format_subset(sessions.uncorrected)}."
    else:
        yield "Bias was not corrected."
    yield "Intensities were z-scored."
    if sessions.unfitted < sessions.used:
        template = f"the symmetric ICBM 2009a template{cite('icbm')}"
        yield f"An affine transform to {template} was fitted in {format_subset(sessions.unfitted)}."
    else:
        yield "No visit could be fitted to a template."


def _describe_screening(run: RunProvenance) -> Iterator[str]:
    outcome = f"quality checks excluded {format_count(run.sessions.rejected, 'visit')}"
    if run.screening:
        yield f"Visits were screened for consistency with the patient's other visits, and {outcome}."
    else:
        yield f"Screening was disabled, so inconsistent visits were kept; the other {outcome}."
    if run.sessions.failed:
        yield f"{format_count(run.sessions.failed, 'visit')} could not be processed."


def _describe_source(source: str, cite: _Citations) -> str:
    """`source` is a value of `Session.sources`. That of computed tissue labels ends with their contrast: "on T1"."""
    if source in _SOURCE_PHRASES:
        return _SOURCE_PHRASES[source]
    if source.startswith(BUILT_IN_SOURCE):
        model = f"a hidden Markov random field model{cite('fast')}"
        return f"estimated by regpipe{source.removeprefix(BUILT_IN_SOURCE)} with {model}"
    return f"made with {source}{cite(next((tool.lower() for tool in _TOOLS if source.startswith(tool)), None))}"


def _describe_registration(run: RunProvenance, cite: _Citations) -> Iterator[str]:
    if run.preprocess_only:
        yield "The run stopped after preprocessing: no deformation was estimated."
        return
    yield _describe_grouping(run.rules)
    yield from _describe_training(run, cite)
    if not run.methods:
        yield "No group was registered."
        return
    methods = "; and with ".join(
        _describe_method(name, provenance, run.group_contrasts.get(name, ()), cite)
        for name, provenance in run.methods.items()
    )
    yield f"A patient's scans were aligned rigidly, and groups were then registered with {methods}."
    for name, count in run.unscored_counts.items():
        yield f"Scores of {name} exclude the {format_count(count, 'patient')} that it was trained or validated on."
    if any(provenance.get("preserve_tumor_volume") for provenance in run.methods.values()):
        yield (
            f"The deformations were constrained to preserve the tumor's volume{cite('volume')}, so expansion and "
            "infiltration were not measured."
        )
    elif run.growth_method:
        yield (
            "Growth was measured by registering all usable scans between two surgeries as one group, with "
            f"{_describe_method(run.growth_method, {}, (), cite)}. The first tumor was propagated to each later "
            "visit, and the change in tumor volume was split into expansion (the propagated tumor's change in "
            "volume), infiltration (later tumor outside it) and regression (propagated tumor that was no longer "
            "tumor). Expansion was estimated from the tissue volume gained within 8 mm of the lesion, less the "
            "dilation of the surrounding tissue, and is given with a 95% interval."
        )


def _describe_grouping(rules: GroupingRules) -> str:
    if rules.across_surgery:
        recovery = f"from 0 to {rules.recovery_days} days after" if rules.recovery_days else "on the day of"
        return (
            f"Scans {recovery} a surgery were excluded. The last scan before each surgery was paired with each later "
            f"scan up to the next surgery, if they lay {rules.min_span_days} to {rules.max_span_days} days apart."
        )
    members = "all the scans" if rules.group_size == "all" else f"any {rules.group_size} scans"
    return (
        f"Scans from 0 to {rules.recovery_days} days after a surgery were excluded. A group was {members} of a patient "
        f"with no surgery between them, if they spanned {rules.min_span_days} to {rules.max_span_days} days."
    )


def _describe_training(run: RunProvenance, cite: _Citations) -> Iterator[str]:
    if not run.split_counts:
        return
    training, validation, test = (run.split_counts.get(name, 0) for name in ("training", "validation", "test"))
    yield (
        f"Patients were split at random into {training:,} for training, {validation:,} for validation and {test:,} for "
        "testing; methods were scored on the test patients only."
    )
    for name, training_run in run.trained.items():
        start = "fine-tuned from existing weights" if training_run.is_fine_tuned else "trained from scratch"
        epochs = f"{format_count(training_run.max_epochs, 'epoch')} (seed {training_run.seed})"
        yield f"The network {name}{cite(METHODS[name].citation)} was {start} for up to {epochs}."


def _describe_method(
    name: str, provenance: Mapping[str, object], contrast_counts: Sequence[tuple[Sequence[str], int]], cite: _Citations
) -> str:
    prefixes = {"tool": "", "preset": "preset ", "weights": "weights "}
    details = [f"{prefix}{provenance[key]}" for key, prefix in prefixes.items() if provenance.get(key)]
    details += [f"on {_format_contrasts(names)} in {format_count(count, 'group')}" for names, count in contrast_counts]
    if isinstance(architecture := provenance.get("design"), Mapping):
        details += _describe_architecture(name, architecture)
    if "refined" in provenance:
        details.append("refined by the solver" if provenance["refined"] else "not refined")
    spec = METHODS[name]
    return spec.description + cite(spec.citation) + (f" ({'; '.join(details)})" if details else "")


def _describe_architecture(name: str, architecture: Mapping[str, object]) -> Iterator[str]:
    """How a pairwise network differs from the published one."""
    size = "published" if architecture["size"] == "paper" else "reduced"
    yield f"{size} size, on {architecture['spacing']} mm voxels"
    if name == "transmorph" and not architecture["inception"]:
        yield "without the Inception blocks"
    if not architecture["affine"]:
        yield "without the rigid alignment"
    if architecture["soft_mask"]:
        yield f"with a {architecture['soft_mask']} tumor mask estimated by a first stage"


def _format_contrasts(contrasts: Sequence[str]) -> str:
    return _format_list([CONTRAST_NAMES[contrast] for contrast in contrasts])


def _format_list(items: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))
