"""The exit status tells Nextflow whether to retry a task with more memory."""

import errno
import mmap
import sys

import numpy as np
import pytest
import SimpleITK as sitk  # noqa: N813
import torch
import typer

from regpipe.cli import console
from regpipe.core.tools import run_tool
from regpipe.errors import InputError

TOO_MANY_BYTES = 2**60
CUBLAS_MESSAGE = "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"


@pytest.fixture(autouse=True)
def isolated_process(monkeypatch):
    monkeypatch.setattr(console, "configure_process", lambda: None)
    monkeypatch.setattr(sys, "argv", ["step"])


def get_exit_status(command):
    app = typer.Typer()
    app.command("step")(command)
    with pytest.raises(SystemExit) as exit_info:
        console.run_app(app)
    return exit_info.value.code


def build_failing_command(error):
    def raise_error():
        raise error

    return raise_error


ALLOCATION_FAILURES = {
    "numpy": lambda: np.empty(TOO_MANY_BYTES, np.uint8),
    "torch": lambda: torch.empty(TOO_MANY_BYTES, dtype=torch.uint8),
    "ITK": lambda: sitk.Image([2**20] * 3, sitk.sitkUInt8),
    "mmap": lambda: mmap.mmap(-1, TOO_MANY_BYTES),
    "CUDA": build_failing_command(torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")),
    "cuBLAS": build_failing_command(RuntimeError(CUBLAS_MESSAGE)),
}


@pytest.mark.parametrize("library", ALLOCATION_FAILURES)
def test_out_of_memory_exits_with_the_status_of_sigkill(library):
    assert get_exit_status(ALLOCATION_FAILURES[library]) == 137


@pytest.mark.parametrize("code", [f"bytearray({TOO_MANY_BYTES})", f"raise RuntimeError({CUBLAS_MESSAGE!r})"])
def test_out_of_memory_in_an_external_tool_exits_with_the_status_of_sigkill(code, tmp_path):
    assert get_exit_status(lambda: run_tool("tool", [sys.executable, "-c", code], tmp_path)) == 137


def test_invalid_input_and_a_full_disk_are_not_taken_for_out_of_memory():
    assert get_exit_status(build_failing_command(InputError("out of memory.nii: no such file"))) == 2
    disk_full = OSError(errno.ENOSPC, "No space left on device", "out of memory.nii")
    assert get_exit_status(build_failing_command(disk_full)) == "out of memory.nii: No space left on device"
