"""Tiny networks, trained and saved as nnU-Net v1 and v2 save theirs. HD-GLIO's Python runs this file too."""

import json
import pickle
import sys
from functools import partial
from pathlib import Path

import numpy as np
import torch

SPACING_MM = 6.0
PATCH_SHAPE = (32, 40, 32)
_KERNELS, _STRIDES = [[3, 3, 3]] * 3, [[1, 1, 1], [2, 2, 2], [2, 2, 2]]


def train_network(network, images, labels, step_count):
    """`images` is (case, channel, *PATCH_SHAPE), and `labels` (case, *PATCH_SHAPE)."""
    images, labels = torch.tensor(images), torch.tensor(labels).long()
    weights = torch.bincount(labels.ravel()).clamp(min=1) ** -0.5
    optimizer = torch.optim.Adam(network.parameters(), betas=(0.7, 0.9))
    for step in range(step_count):
        # Two cases at a time: torch has a faster convolution for batches.
        cases, axes = torch.randperm(len(images))[:2], [axis for axis in (-1, -2, -3) if torch.rand(()) < 0.5]
        optimizer.param_groups[0]["lr"] = 0.03 * (1 - step / step_count)
        optimizer.zero_grad()
        logits = network(images[cases].flip(axes))
        torch.nn.functional.cross_entropy(logits, labels[cases].flip(axes), weights).backward()
        optimizer.step()


def write_v2_model(directory, images, labels, dataset, fold, is_skull_stripped, step_count):
    from nnunetv2.utilities.get_network_from_plans import get_network_from_plans

    architecture = {
        "network_class_name": "dynamic_network_architectures.architectures.unet.PlainConvUNet",
        "arch_kwargs": {
            "n_stages": 3,
            "features_per_stage": [4, 8, 8],
            "conv_op": "torch.nn.Conv3d",
            "kernel_sizes": _KERNELS,
            "strides": _STRIDES,
            "n_conv_per_stage": [1, 1, 1],
            "n_conv_per_stage_decoder": [1, 1],
            "conv_bias": True,
            "norm_op": None,
            "norm_op_kwargs": None,
            "dropout_op": None,
            "dropout_op_kwargs": None,
            "nonlin": "torch.nn.LeakyReLU",
            "nonlin_kwargs": {"inplace": True},
        },
        "_kw_requires_import": ["conv_op", "norm_op", "dropout_op", "nonlin"],
    }
    channel_count = images.shape[1]
    configuration = {
        "data_identifier": "tiny",
        "preprocessor_name": "DefaultPreprocessor",
        "batch_size": 1,
        "patch_size": PATCH_SHAPE,
        "spacing": [SPACING_MM] * 3,
        "normalization_schemes": ["ZScoreNormalization"] * channel_count,
        "use_mask_for_norm": [is_skull_stripped] * channel_count,
        "architecture": architecture,
    }
    for kind in ("data", "seg", "probabilities"):
        options = {"is_seg": kind == "seg", "order": 1, "order_z": 0, "force_separate_z": None}
        configuration |= {
            f"resampling_fn_{kind}": "resample_data_or_seg_to_shape",
            f"resampling_fn_{kind}_kwargs": options,
        }
    plans = {
        "dataset_name": "Dataset001_Tiny",
        "plans_name": "nnUNetPlans",
        "transpose_forward": [0, 1, 2],
        "transpose_backward": [0, 1, 2],
        "image_reader_writer": "SimpleITKIO",
        "label_manager": "LabelManager",
        "foreground_intensity_properties_per_channel": {str(channel): {} for channel in range(channel_count)},
        "configurations": {"3d_fullres": configuration},
    }
    torch.manual_seed(0)
    network = get_network_from_plans(
        *architecture.values(), channel_count, len(dataset["labels"]), deep_supervision=False
    )
    train_network(network, images, labels, step_count)
    (directory / f"fold_{fold}").mkdir(parents=True)
    (directory / "plans.json").write_text(json.dumps(plans))
    (directory / "dataset.json").write_text(json.dumps(dataset))
    checkpoint = {
        "network_weights": network.state_dict(),
        "trainer_name": "nnUNetTrainer",
        "logging": {"mean_fg_dice": [np.float32(0.5)], "lrs": np.ones(2)},  # torch rejects numpy values by default
        "init_args": {"configuration": "3d_fullres"},
        "inference_allowed_mirroring_axes": (0, 1, 2),
    }
    torch.save(checkpoint, directory / f"fold_{fold}" / "checkpoint_final.pth")


def write_v1_model(directory, images, labels, step_count):
    from nnunet.training.network_training.nnUNetTrainerV2 import nnUNetTrainerV2

    stage = {
        "batch_size": 1,
        "num_pool_per_axis": [1, 1, 1],
        "patch_size": PATCH_SHAPE,
        "current_spacing": np.full(3, SPACING_MM),
        "do_dummy_2D_data_aug": False,
        "pool_op_kernel_sizes": _STRIDES[1:2],
        "conv_kernel_sizes": _KERNELS[:2],
    }
    plans = {
        "plans_per_stage": {0: stage},
        "dataset_properties": {"intensityproperties": None},
        "normalization_schemes": dict.fromkeys(range(4), "nonCT"),
        "use_mask_for_norm": dict.fromkeys(range(4), True),
        "base_num_features": 6,
        "conv_per_stage": 1,
        "num_modalities": 4,
        "num_classes": 2,
        "all_classes": [1, 2],
        "keep_only_largest_region": None,
        "min_region_size_per_class": None,
        "transpose_forward": [0, 1, 2],
        "transpose_backward": [0, 1, 2],
        "data_identifier": "tiny",
    }
    trainer = nnUNetTrainerV2("plans.pkl", 0, str(directory), "absent", stage=0)
    trainer.process_plans(plans)
    trainer.initialize(training=False)
    trainer.network.do_ds = False
    train_network(trainer.network.cpu(), images, labels, step_count)
    trainer.all_val_eval_metrics = [np.float64(0.5)]  # as in any real checkpoint; current torch rejects it by default
    torch.save = partial(torch.save, _use_new_zipfile_serialization=False)  # the format until 2020
    trainer.log_file = "/dev/null"
    trainer.save_checkpoint(str(directory / "fold_0" / "model_final_checkpoint.model"), save_optimizer=False)
    (directory / "plans.pkl").write_bytes(pickle.dumps(plans))
    (directory / "postprocessing.json").write_text(json.dumps({"for_which_classes": [[1, 2]]}))
    (directory / "version").write_text("2\n")


if __name__ == "__main__":
    with np.load(sys.argv[2]) as cases:
        write_v1_model(Path(sys.argv[1]), cases["images"], cases["labels"], int(sys.argv[3]))
