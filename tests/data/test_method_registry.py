import inspect
import subprocess
import sys
from pkgutil import resolve_name

import pytest

from regpipe.data.methods import BASELINES, DEFAULT_PRESET, METHODS, NETWORKS, PAIRWISE, get_method_spec
from regpipe.errors import InputError
from regpipe.report.references import REFERENCES


@pytest.mark.parametrize("name", [name for name, spec in METHODS.items() if spec.kind == "builtin"])
def test_builtin_entry_point_takes_a_stack_and_the_shared_keywords(name):
    function = resolve_name(METHODS[name].import_path)
    assert inspect.signature(function).bind("stack", backend=None, preserve_tumor_volume=False)


@pytest.mark.parametrize("name", NETWORKS)
def test_network_entry_point_is_a_network_class(name):
    from regpipe.registration.networks.network import Network  # only these tests need torch

    assert issubclass(resolve_name(METHODS[name].import_path), Network)


@pytest.mark.parametrize("name", BASELINES)
def test_baseline_entry_point_implements_its_presets(name):
    spec = METHODS[name]
    module = resolve_name(spec.import_path)
    assert spec.tool
    assert DEFAULT_PRESET in spec.presets
    assert set(module.PRESETS) == set(spec.presets)
    assert all(map(callable, [module.get_version, *module.PRESETS.values()]))


@pytest.mark.parametrize("spec", METHODS.values(), ids=METHODS)
def test_citation_and_shipped_weights_exist(spec):
    assert spec.citation is None or spec.citation in REFERENCES
    assert spec.shipped_weights_path is None or spec.shipped_weights_path.is_file()


def test_released_method_names_are_registered():
    assert PAIRWISE == ("transmorph", "voxelmorph", "vtn")
    assert set(NETWORKS) == {"groupnet", "unet", "unet-2stage", *PAIRWISE}
    assert set(METHODS) == {"solver", "affine", *NETWORKS, "ants", "niftyreg", "elastix", "greedy"}


def test_unknown_method_is_rejected_with_the_choices():
    with pytest.raises(InputError, match="method 'demons' is unknown: choose among solver, affine, groupnet"):
        get_method_spec("demons")


def test_options_and_registry_import_no_numerical_library():
    code = "import sys, regpipe.data.options; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"numpy", "numba", "torch", "regpipe.registration"}.intersection(modules)
