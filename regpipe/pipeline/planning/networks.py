"""Which subjects a run trains on, and whether its networks can take the cohort."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from regpipe.data.architecture import Architecture
from regpipe.data.cohort import SessionRecord
from regpipe.data.grouping.groups import Grouping
from regpipe.data.methods import METHODS, NETWORKS
from regpipe.data.options import Options
from regpipe.data.quality import QualityIssue
from regpipe.errors import InputError
from regpipe.io.outputs import OutputDirectory
from regpipe.io.tables import has_header, write_table
from regpipe.training.config import TrainingConfig
from regpipe.training.split import split_subjects

_SPLIT_COLUMNS = ("subject", "side")


@dataclass(frozen=True)
class NetworkPlan:
    """`weights` are the user's checkpoint, if any. With a `config`, training starts from them.

    `issues` warn of weights whose training scans are unknown.
    """

    architecture: Architecture
    weights: Path | None
    config: TrainingConfig | None
    issues: Sequence[QualityIssue] = ()

    @property
    def required_contrasts(self) -> tuple[str, ...]:
        """Empty for a groupwise network, which takes any primary contrast."""
        return self.architecture.contrasts if METHODS[self.architecture.method].is_pairwise else ()


def assign_splits(grouping: Grouping, config: TrainingConfig | None, test_fraction: float) -> dict[str, str]:
    """Each subject's split. Without training, every subject is a test subject."""
    subjects = [interval.subject for interval in grouping.intervals]
    return split_subjects(subjects, test_fraction, config.seed) if config else dict.fromkeys(subjects, "test")


def check_splits_path(path: Path) -> None:
    """Raise an InputError if `path` is a file that `write_splits` did not write."""
    owned_names = [path.name] if has_header(path, _SPLIT_COLUMNS) else []
    OutputDirectory(path.parent, owned_names=owned_names).check([path.name])


def write_splits(path: Path, splits: Mapping[str, str]) -> None:
    check_splits_path(path)
    write_table(path, _SPLIT_COLUMNS, splits.items())


def plan_networks(options: Options, config: TrainingConfig | None, grouping: Grouping) -> dict[str, NetworkPlan]:
    """The networks among `options.methods`, after checking that each gets weights that fit the groups and options."""
    names = [method for method in options.methods if method in NETWORKS]
    if config and not names:
        raise InputError(f"--train: --methods names no network; add one of {', '.join(NETWORKS)}")
    if not names and not options.weights:
        return {}
    weights, sizes = _match_weights(options.weights, names), {len(group.records) for group in grouping.groups}
    networks = {}
    for name in names:
        if METHODS[name].is_pairwise and sizes != {2}:
            raise InputError(f"--group_size: {name} registers pairs; give --group_size 2, or --across_surgery")
        networks[name] = _plan_network(name, weights.get(name), config, sizes, options.preserve_tumor_volume)
        _check_contrasts(networks[name], grouping.records)
    _check_unused_options([network.config for network in networks.values() if network.config])
    return networks


def _plan_network(
    name: str, weights: Path | None, config: TrainingConfig | None, group_sizes: set[int], preserve_tumor_volume: bool
) -> NetworkPlan:
    from regpipe.data.fingerprints import check_training_overlap  # a plan without networks does not need numpy
    from regpipe.io import checkpoint

    if config:
        config = replace(config, method=name, preserve_tumor_volume=preserve_tumor_volume)
        architecture = config.build_architecture(group_sizes)
        if initial := checkpoint.read_initial_weights(name, weights):
            checkpoint.check_initial_weights(initial.architecture, architecture)
    else:
        architecture = checkpoint.read_checkpoint(path := checkpoint.find_weights(name, weights)).architecture
        for size in group_sizes:
            checkpoint.check_group_size(path, architecture, size)
        checkpoint.check_preservation(path, architecture, preserve_tumor_volume)
    issues = check_training_overlap(checkpoint.read_checkpoint(weights).training_fingerprints, ()) if weights else []
    return NetworkPlan(architecture, weights, config, [replace(i, message=f"{name}: {i.message}") for i in issues])


def _match_weights(paths: Sequence[Path], networks: Sequence[str]) -> dict[str, Path]:
    """Each checkpoint by the network that it was trained as."""
    from regpipe.io.checkpoint import read_checkpoint

    weights: dict[str, Path] = {}
    for path in paths:
        method = read_checkpoint(path).architecture.method
        if method not in networks:
            raise InputError(f"{path}: holds weights for {method}, which is not among the methods")
        if method in weights:
            raise InputError(f"{path}: holds weights for {method}, and so does {weights[method]}")
        weights[method] = path.absolute()
    return weights


def _check_unused_options(configs: Sequence[TrainingConfig]) -> None:
    """The networks share their training options, and each option that was set must affect one of them."""
    unused = [config.find_unused_fields(simulated=False) for config in configs]
    for name, cause in unused[0].items() if unused else ():
        if all(name in fields for fields in unused) and getattr(configs[0], name) != getattr(TrainingConfig, name):
            raise InputError(f"--train_options: --{name} has no effect {cause}")


def _check_contrasts(network: NetworkPlan, records: Sequence[SessionRecord]) -> None:
    architecture, lines = network.architecture, []
    for contrast in network.required_contrasts:
        if missing := [record for record in records if contrast not in record.paths]:
            example = f"subject {missing[0].subject!r}, session {missing[0].session!r}"
            lines.append(f"{contrast} is missing for {len(missing):,} of {len(records):,} scans, such as {example}")
    if lines:
        requirement = f"{architecture.method} needs {', '.join(architecture.contrasts)} in every session"
        hint = "add them, or train it on fewer, as with --contrasts flair among the training options"
        raise InputError("\n".join([f"{requirement}; {hint}", *lines]))
