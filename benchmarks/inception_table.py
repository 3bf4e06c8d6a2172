"""The Inception-TransMorph paper's Table 1 at reduced size, on simulated resections.

    python benchmarks/inception_table.py --train $REGPIPE_SHARED/data/glioma/01476 \\
        --test $REGPIPE_SHARED/data/glioma/01481 --out scratch/inception

The cases are simulated on 2 mm voxels from the brains in these directories. An interrupted run resumes.
"""

import argparse
from pathlib import Path

from regpipe.cli.bratsreg import write_brats_table
from regpipe.core.threads import limit_threads
from regpipe.simulation.bratsreg import write_resections


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--train", type=Path, nargs="+", required=True)
    parser.add_argument("--test", type=Path, nargs="+", required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--cases", type=int, nargs=2, default=[24, 12], metavar=("TRAIN", "TEST"))
    parser.add_argument("--size", choices=["tiny", "small", "paper"], default="tiny")
    parser.add_argument("--spacing", type=int, default=6)
    parser.add_argument("--epochs", type=int, default=9, help="of 100 steps")
    parser.add_argument("--learning-rate", type=float, default=3e-3)
    parser.add_argument("--seed", type=int, default=0, help="of the training; the cases stay the same")
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()
    train, test = options.out / "train", options.out / "test"
    with limit_threads(options.threads):
        for index, (directory, sources) in enumerate({train: options.train, test: options.test}.items()):
            if not directory.exists():
                write_resections(directory, options.cases[index], 100 + index, sources, voxel_mm=2)
        settings = {name: getattr(options, name) for name in ("size", "spacing", "epochs", "learning_rate", "seed")}
        write_brats_table(
            train, options.out / f"seed{options.seed}", test, steps_per_epoch=100, mixed_precision=True, **settings
        )


if __name__ == "__main__":
    main()
