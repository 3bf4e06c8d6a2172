"""Detection and false-alarm rates of the quality checks.

    python benchmarks/quality.py $REGPIPE_SHARED/data [CASE ...]

Every valid series and each of its pairs must pass. Each variant edits one pair per FLAIR series, after preprocessing.
An input error counts as detected if any check reports it. One line is printed per trial, and then the totals.
"""

import argparse
import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import combinations
from pathlib import Path

from quality_series import list_series, load_series
from quality_variants import INVALID_VARIANTS, VALID_VARIANTS, require_tumor, take_tumor_mask

from regpipe.core.threads import limit_threads
from regpipe.data.options import Options
from regpipe.data.session import Session
from regpipe.preprocessing.alignment import align_sessions
from regpipe.preprocessing.rigid_alignment import search
from regpipe.preprocessing.session import check_session

type Trial = tuple[str, Callable[[], Sequence[Session] | None]]

MEASUREMENTS = ("correlation", "mirror_correlation_gain", "relative_scale", "missing_brain_ml", "lesion_dice")
STRANGERS = ("01477", "01485")


def generate_trials(name: str, load: Callable[[str], list[Session]]) -> Iterator[Trial]:
    """Each trial's title, and a function that returns its sessions, or None if it does not apply."""
    sessions = load(name)
    for indices in dict.fromkeys([*combinations(range(len(sessions)), 2), tuple(range(len(sessions)))]):
        yield f"valid: sessions {indices}", partial(list, [sessions[index] for index in indices])
    first, last = sessions[2 if sessions[3:] else 0], sessions[-1]
    if "-t" in name:
        yield "another contrast: with the FLAIR", lambda: (load(name.partition("-")[0])[0], last)
        return
    stranger = load(STRANGERS[name == STRANGERS[0]])[0]
    variants = {f"valid variant: {title}": variant for title, variant in VALID_VARIANTS.items()} | INVALID_VARIANTS
    variants["another subject: scan"] = lambda a, _: (a, stranger)
    shift_mm = stranger.masks["brain"].centroid - last.masks["brain"].centroid
    variants["another subject: mask"] = require_tumor(lambda a, b: (a, take_tumor_mask(b, stranger, shift_mm)))
    yield from ((title, partial(variant, first, last)) for title, variant in variants.items())


def run_trial(title: str, sessions: Sequence[Session], is_valid: bool) -> bool:
    """Whether the outcome is correct."""
    start = time.process_time()
    sessions, _ = align_sessions(list(map(check_session, sessions)), Options())
    checks = {issue.check for session in sessions for issue in session.issues}
    if "-t" in title:
        checks.discard("primary_contrast")
    values = (" ".join(f"{s.measurements[n]:.3f}" for s in sessions if n in s.measurements) for n in MEASUREMENTS)
    is_correct, seconds = is_valid != bool(checks), f"{time.process_time() - start:.1f}"
    print("ok  " if is_correct else "FAIL", f"{title:<55}", seconds, *values, *sorted(checks), sep=" | ", flush=True)
    return is_correct


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("cases", type=Path, nargs="*")
    parser.add_argument("--seeds", type=int, nargs="*", default=range(20, 24), help="of the simulated subjects")
    parser.add_argument("--cache", type=Path, help="a directory for the preprocessed sessions")
    parser.add_argument("--select", default="", help="a regular expression for the trials to run")
    arguments, outcomes = parser.parse_args(), defaultdict(list)
    loaders = dict(list_series(arguments.data, arguments.cases, arguments.seeds))
    # No head here needs the 26 further rotations, which take seconds after each mismatch.
    search._SEARCH_ANGLES = search._SEARCH_ANGLES[1:2]

    def load(name: str) -> list[Session]:
        return load_series(loaders[name], arguments.cache and arguments.cache / f"{name}.pkl")

    print("result", "trial", "seconds", *MEASUREMENTS, "checks", sep=" | ")
    for name in loaders:
        for title, build_sessions in generate_trials(name, load):
            if re.search(arguments.select, f"{name} {title}") and (sessions := build_sessions()):
                is_correct = run_trial(f"{name} {title}", sessions, is_valid=title.startswith("valid"))
                outcomes[title.partition(":")[0]].append(is_correct)
    for kind, results in outcomes.items():
        print(f"{kind}: {sum(results)} of {len(results)} correct")


if __name__ == "__main__":
    with limit_threads(1):
        main()
