"""Python runs this as `hd_glio_predict` starts. It prints HD-GLIO's version, and restricts `torch.load`.

It also turns HD-GLIO's two workers into threads: nnU-Net v1 hangs if a worker process is killed for lack of memory,
whereas a single process exits, and can be retried.
"""

import multiprocessing
import runpy
from importlib.metadata import distributions
from multiprocessing.pool import ThreadPool
from pathlib import Path
from threading import Thread
from typing import Any


class Worker(Thread):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options, daemon=True)

    def terminate(self) -> None:
        """nnU-Net calls this only after the worker has finished."""


if __name__ == "sitecustomize":
    vars(multiprocessing).update(Process=Worker, Pool=ThreadPool)
    for distribution in distributions(name="hd-glio"):
        print("hd-glio", distribution.version, flush=True)
        runpy.run_path(str(Path(__file__).parents[1] / "weights_only.py"))
