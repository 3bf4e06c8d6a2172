"""Models for the real HD-BET, HD-GLIO and nnU-Net, trained in seconds on simulated subjects.

Each `train_*` function returns the model's directory.
"""

import os
import shutil
import subprocess
from dataclasses import replace
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from requirements import install_tool
from scipy import ndimage

from regpipe.core.grid import RAS_AFFINE
from regpipe.core.resampling import resample_volume
from regpipe.core.volume import find_bounding_box
from regpipe.data.session import Session
from regpipe.preprocessing.segmentation.segmenters import HdGlio
from regpipe.simulation.subject import SimulatedSubject

_TEST_DIRECTORY = Path(__file__).parent
_CASES = ((100, 0), (100, 400), (101, 200), (102, 300))  # seeds and days


@cache
def _simulate_subject(seed):
    return SimulatedSubject(np.random.default_rng(seed), last_day=400)


@cache
def simulate_session(seed=0, day=400):
    """A whole head with four contrasts, and its true masks and labels (1 CSF, 2 GM, 3 WM)."""
    scan = _simulate_subject(seed).simulate_session(day)
    flair, brain, tumor = scan.image, scan.brain_mask, scan.tumor_mask
    noise = np.random.default_rng(seed).normal(0, 3, (3, *flair.grid.shape))
    tissues = np.where(tumor.data, 4, scan.tissue_labels.data)
    contrasts = {
        name: flair.with_data(abs(np.array(intensities)[tissues] + contrast_noise).astype(np.float32))
        for (name, intensities), contrast_noise in zip(_INTENSITIES.items(), noise, strict=True)
    }
    return Session(f"subject {seed}", flair, brain, tumor, scan.tissue_labels, secondary_images=contrasts)


# Outside, CSF, GM, WM and tumor.
_INTENSITIES = {"t1": (0, 25, 70, 100, 55), "t1ce": (0, 25, 70, 100, 190), "t2": (0, 200, 100, 70, 150)}


def remove_masks(session):
    return replace(session, brain_mask=None, tumor_mask=None, tissue_labels=None)


def train_hd_bet(models):
    dataset = {"channel_names": {"0": "MRI"}, "labels": {"background": 0, "brain": 1}, "file_ending": ""}
    return _train_v2_model(models / "hd-bet", ["flair"], dataset, "all", is_skull_stripped=False, step_count=70)


def train_nnunet(directory):
    """A tumor model for FLAIR alone."""
    dataset = {"channel_names": {"0": "t2f"}, "labels": {"background": 0, "edema": 1}, "file_ending": ".mha"}
    return _train_v2_model(directory, ["flair"], dataset, 0, is_skull_stripped=True, step_count=80)


def train_hd_glio(models):
    """Training runs in HD-GLIO's environment."""
    images, labels = _build_training_cases(["t1", "t1ce", "t2", "flair"], is_skull_stripped=True)
    program = install_tool(HdGlio.tool).get_program_path("hd_glio_predict")
    python = Path(shutil.which(program)).resolve().with_name("python")
    with TemporaryDirectory() as work_directory:
        np.savez(Path(work_directory) / "cases.npz", images=images, labels=2 * labels)
        command = [
            python,
            "-I",
            _TEST_DIRECTORY / "tiny_networks.py",
            (models / "hd-glio").absolute(),
            "cases.npz",
            "100",
        ]
        environment = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
        subprocess.run(command, check=True, cwd=work_directory, env=environment)
    return models / "hd-glio"


def _train_v2_model(directory, contrasts, dataset, fold, is_skull_stripped, step_count):
    import torch
    from preprocessing.segmentation.tiny_networks import write_v2_model

    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)  # on a busy machine, more threads are far slower
    with torch.random.fork_rng(devices=[]):
        write_v2_model(
            directory,
            *_build_training_cases(contrasts, is_skull_stripped),
            dataset,
            fold,
            is_skull_stripped,
            step_count,
        )
    torch.set_num_threads(thread_count)
    return directory


def _build_training_cases(contrasts, is_skull_stripped):
    """Images and masks as nnU-Net prepares them: cropped, z-scored, resampled, and centered in a patch."""
    from preprocessing.segmentation.tiny_networks import PATCH_SHAPE, SPACING_MM

    def extract_patch(data, spacing):
        resampled = ndimage.zoom(data.astype(np.float32), spacing / SPACING_MM, order=1, grid_mode=True, mode="nearest")
        padded = np.pad(resampled, [(size, size) for size in PATCH_SHAPE])
        starts = (np.array(padded.shape) - PATCH_SHAPE) // 2
        return padded[tuple(slice(start, start + size) for start, size in zip(starts, PATCH_SHAPE, strict=True))]

    images, labels = [], []
    for session in (simulate_session(*case) for case in _CASES):
        grid = session.image.grid.reorient(RAS_AFFINE)
        foreground = resample_volume(session.brain_mask, grid).data if is_skull_stripped else np.ones(grid.shape, bool)
        box, volumes = find_bounding_box(foreground), session.images
        channels = [resample_volume(volumes[name], grid).data for name in contrasts]
        z_scores = [(data - data[foreground].mean()) / data[foreground].std() * foreground for data in channels]
        images.append([extract_patch(data[box], grid.spacing) for data in z_scores])
        mask = resample_volume(session.tumor_mask if is_skull_stripped else session.brain_mask, grid)
        labels.append(extract_patch(mask.data[box], grid.spacing) >= 0.5)
    return np.array(images), np.array(labels, np.int64)
