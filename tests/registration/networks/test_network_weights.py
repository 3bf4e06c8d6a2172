import json

import numpy as np
import phantom
import pytest
from safetensors.numpy import save_file

import regpipe
from regpipe.data.architecture import Architecture
from regpipe.data.methods import METHODS
from regpipe.io.checkpoint import Checkpoint
from regpipe.registration.networks.network import build_network, copy_to_arrays

SHIPPED_PATH = METHODS["groupnet"].shipped_weights_path


def write_unet_weights(path):
    architecture = Architecture("unet", 3, 4)
    Checkpoint(architecture, copy_to_arrays(build_network(architecture, "cpu").state_dict()), {}).write(path)


def write_flipped_bit(path):
    content = bytearray(SHIPPED_PATH.read_bytes())
    content[-99] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("write", "method", "cause"),
    [
        (lambda path: None, "groupnet", "no such weights file"),
        (lambda path: path.write_bytes(SHIPPED_PATH.read_bytes()[:-500]), "groupnet", "truncated"),
        (write_flipped_bit, "groupnet", "checksum"),
        (lambda path: save_file({"a": np.zeros(2)}, path), "groupnet", "not a regpipe checkpoint"),
        (lambda path: save_file({}, path, {"regpipe": json.dumps({"format": 9})}), "groupnet", "has format 9"),
        (write_unet_weights, "unet-2stage", "holds weights for unet, not unet-2stage"),
        (write_unet_weights, "unet", "groups of 3 scans, and cannot take 2"),
        (write_unet_weights, "solver", "takes no weights"),
    ],
)
def test_invalid_or_incompatible_weights_are_rejected(tmp_path, write, method, cause):
    write(tmp_path / "w.safetensors")
    with pytest.raises(regpipe.InputError, match=f"w.safetensors: .*{cause}"):
        regpipe.register(
            **phantom.build_inputs(phantom.simulate_series(2)), method=method, weights=tmp_path / "w.safetensors"
        )
