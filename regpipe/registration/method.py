"""The interface that all registration methods share."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from functools import partial
from pkgutil import resolve_name
from typing import Any

from regpipe.core.displacement import Deformation
from regpipe.core.kernels.backend import select_backend
from regpipe.core.tools import require_tools
from regpipe.data.contrasts import PRIMARY_CONTRAST
from regpipe.data.methods import BASELINES, DEFAULT_PRESET, MethodSpec, get_method_spec
from regpipe.data.options import Options
from regpipe.data.stack import ImageStack
from regpipe.errors import InputError


@dataclass(frozen=True, eq=False)
class Method:
    """A loaded method, ready for any number of groups.

    Attributes:
        provenance: What else determines the result, for result.json.
        runs_solver: Whether the solver runs, alone or to refine a network's prediction.
        requested_contrasts: What the solver matches. Empty means every contrast that two sessions have.
        required_contrasts: What a network was trained on, which every session must have.
        uses_alignment: False for weights that take the sessions where their headers put them.
        check_group_size: Raises an InputError for a number of sessions that the method cannot take.
        training_fingerprints: Those of the scans that a network was trained on. None if they are unknown.
    """

    name: str
    run: Callable[[ImageStack], list[Deformation]]
    provenance: dict[str, Any] = field(default_factory=dict)
    runs_solver: bool = False
    requested_contrasts: tuple[str, ...] = ()
    required_contrasts: tuple[str, ...] = ()
    uses_alignment: bool = True
    check_group_size: Callable[[int], None] = lambda session_count: None
    training_fingerprints: frozenset[str] | None = frozenset()

    def __post_init__(self) -> None:
        requested = set(self.requested_contrasts)
        if requested and (omitted := [name for name in self.required_contrasts if name not in requested]):
            raise InputError(f"contrasts: {omitted[0]} cannot be omitted, as {self.name} was trained on it")
        if not self.runs_solver and requested.difference(self.required_contrasts or [PRIMARY_CONTRAST]):
            raise InputError(f"contrasts: only the solver matches several, and method {self.name!r} does not run it")


def load_method(options: Options) -> Method:
    """Load the single method that `options` name, and nothing that only other methods need."""
    (spec,) = map(get_method_spec, options.methods)
    if options.weights and spec.kind != "network":
        raise InputError(f"{options.weights[0]}: method {spec.name!r} is not a network, and takes no weights")
    if options.preset and spec.kind != "baseline":
        baselines = ", ".join(BASELINES)
        raise InputError(f"preset {options.preset!r}: method {spec.name!r} takes none; presets are for {baselines}")
    loaders = {"builtin": _load_builtin, "network": _load_network, "baseline": _load_baseline}
    return loaders[spec.kind](spec, options)


def _load_builtin(spec: MethodSpec, options: Options) -> Method:
    backend, function = select_backend(options.device), resolve_name(spec.import_path)
    run = partial(function, backend=backend, preserve_tumor_volume=options.preserve_tumor_volume)
    return Method(spec.name, run, _describe_run(backend.device, options), spec.is_deformable, options.contrasts)


def _load_network(spec: MethodSpec, options: Options) -> Method:
    from regpipe.io.checkpoint import check_group_size, check_preservation, find_weights, read_checkpoint

    backend, path = select_backend(options.device), find_weights(spec.name, next(iter(options.weights), None))
    checkpoint = read_checkpoint(path, spec.name)
    architecture = checkpoint.architecture
    check_preservation(path, architecture, options.preserve_tumor_volume)

    from regpipe.registration.networks.method import NetworkMethod  # torch loads only after the checks

    provenance = _describe_run(backend.device, options) | {"weights": checkpoint.checksum, "refined": options.refine}
    return Method(
        spec.name,
        NetworkMethod(checkpoint, backend, options.refine, options.preserve_tumor_volume),
        provenance | ({"design": asdict(architecture)} if spec.is_pairwise else {}),
        runs_solver=options.refine,
        requested_contrasts=options.contrasts,
        required_contrasts=architecture.contrasts if spec.is_pairwise else (),
        uses_alignment=architecture.affine,
        check_group_size=partial(check_group_size, path, architecture),
        training_fingerprints=checkpoint.training_fingerprints,
    )


def _load_baseline(spec: MethodSpec, options: Options) -> Method:
    """A baseline's module has `PRESETS`, which are called with an image stack, and `get_version`."""
    assert spec.tool
    require_tools([spec.tool])
    module, preset = resolve_name(spec.import_path), options.preset or DEFAULT_PRESET
    provenance = {"device": "cpu", "preset": preset, "tool": f"{spec.tool.name} {module.get_version()}"}
    return Method(spec.name, module.PRESETS[preset], provenance, requested_contrasts=options.contrasts)


def _describe_run(device: str, options: Options) -> dict[str, Any]:
    return {"device": device} | ({"preserve_tumor_volume": True} if options.preserve_tumor_volume else {})
