import os
from dataclasses import replace
from importlib import import_module
from pathlib import Path

import pytest
from hypothesis import settings
from requirements import ROOT, report_unavailable

from regpipe.core.kernels.backend import create_cuda_backend, get_torch_backend
from regpipe.core.threads import limit_threads

SLOW_DIRECTORIES = ("baselines", "networks", "pipeline", "product", "training")

settings.register_profile("quick", max_examples=25, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")

# Other workers need the cores on which torch's idle threads would spin.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
os.environ.setdefault("REGPIPE_TOOLS_DIR", str(ROOT / ".tools/environments"))


def pytest_collection_modifyitems(items):
    """Start the directories with the slowest files first, which balances the load between xdist workers."""
    items.sort(key=lambda item: item.path.parent.name not in SLOW_DIRECTORIES)


@pytest.fixture(scope="session", autouse=True)
def thread_limit():
    """As in a real run: BLAS rounds differently on several threads, and its idle threads slow a busy machine."""
    with limit_threads(None):
        yield


@pytest.fixture(scope="session")
def shared_directory():
    """The directory whose data/ has real scans, which are not part of the repository."""
    directory = os.environ.get("REGPIPE_SHARED")
    if not directory or not Path(directory).is_dir():
        report_unavailable("REGPIPE_SHARED does not name the directory of real scans")
    return Path(directory).resolve()


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def torch_device(request):
    """The torch backend on each device."""
    backend = get_torch_backend(request.param)
    if request.param == "cuda" and not backend.xp.cuda.is_available():
        pytest.skip("there is no GPU")
    return backend


@pytest.fixture(
    scope="session",
    params=["torch-cpu", *(pytest.param(name, marks=pytest.mark.cuda) for name in ("torch-cuda", "triton-cuda"))],
)
def tensor_backend(request):
    """Each backend that can run the solver on tensors. Parametrise it with "triton-cpu" for Triton's interpreter."""
    kernels, device = request.param.split("-")
    backend = get_torch_backend(device)
    has_gpu = backend.xp.cuda.is_available()
    if device == "cuda" and not has_gpu:
        pytest.skip("there is no GPU")
    if kernels == "torch":
        return backend
    if device == "cuda":
        return create_cuda_backend()
    if has_gpu:
        pytest.skip("a process either compiles or interprets the Triton kernels, and this one has a GPU")
    pytest.importorskip("triton")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRITON_INTERPRET", "1")  # read when a kernel is defined
        return replace(backend, kernels=import_module("regpipe.core.kernels.cuda"))
