from dataclasses import fields

import pytest

from regpipe.data.methods import METHODS, NETWORKS
from regpipe.errors import InputError
from regpipe.training.config import TrainingConfig


@pytest.mark.parametrize("method", NETWORKS)
def test_registry_lists_existing_config_fields(method):
    assert set() < set(METHODS[method].training.fields) < {field.name for field in fields(TrainingConfig)}


@pytest.mark.parametrize(
    ("name", "expected_methods"),
    [
        ("epochs", set(NETWORKS)),
        ("spacing", set(NETWORKS) - {"groupnet"}),
        ("masking", {"groupnet", "unet", "unet-2stage"}),
        ("coarse_smoothness", {"unet-2stage"}),
        ("edge_weight", {"transmorph", "voxelmorph", "vtn"}),
        ("inception", {"transmorph"}),
    ],
)
def test_field_affects_only_its_methods(name, expected_methods):
    methods = {method for method in NETWORKS if name not in TrainingConfig(method).find_unused_fields(simulated=False)}
    assert methods == expected_methods


def test_groupwise_network_rejects_volume_preservation():
    with pytest.raises(InputError, match="unet cannot be trained for it"):
        TrainingConfig("unet", preserve_tumor_volume=True).build_architecture({2})
