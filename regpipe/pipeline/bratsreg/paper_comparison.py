"""The variants in Table 1 of the Inception-TransMorph paper, and measured errors beside the published ones."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from regpipe.comparison.metrics.landmarks import LandmarkScore, average_scores
from regpipe.comparison.wilcoxon import run_signed_rank_test
from regpipe.training.config import TrainingConfig

type CaseScores = dict[str, LandmarkScore]  # by row title
UNREGISTERED, LINEAR, SOLVER = "No registration", "Linear alignment alone", "Solver"


class Variant(NamedTuple):
    affine: bool
    inception: bool
    edges: bool
    published_mm: float

    @property
    def title(self) -> str:
        components = " + Inception" * self.inception + " + edge maps" * self.edges
        return f"TransMorph{components}, {'with' if self.affine else 'without'} affine"

    @property
    def directory_name(self) -> str:
        return "transmorph" + "-inception" * self.inception + "-edges" * self.edges + "-affine" * self.affine


VARIANTS = (
    Variant(affine=False, inception=False, edges=False, published_mm=7.29),
    Variant(affine=False, inception=True, edges=False, published_mm=7.66),
    Variant(affine=False, inception=True, edges=True, published_mm=6.15),
    Variant(affine=True, inception=False, edges=False, published_mm=4.06),
    Variant(affine=True, inception=True, edges=False, published_mm=2.91),
    Variant(affine=True, inception=True, edges=True, published_mm=3.51),
)
_TITLES = [variant.title for variant in VARIANTS]
_PUBLISHED_MM = {UNREGISTERED: 7.8} | {variant.title: variant.published_mm for variant in VARIANTS}
_ABLATIONS = {  # the rows before and after each change
    "Affine first, with Inception": (_TITLES[1], _TITLES[4]),
    "Inception, without affine": (_TITLES[0], _TITLES[1]),
    "Inception, with affine": (_TITLES[3], _TITLES[4]),
    "Edge maps, without affine": (_TITLES[1], _TITLES[2]),
    "Edge maps, with affine": (_TITLES[4], _TITLES[5]),
    "The paper's best row, after linear alignment": (LINEAR, _TITLES[4]),
    "The solver, in place of that row": (_TITLES[4], SOLVER),
}


def format_paper_table(
    scores: dict[str, CaseScores], config: TrainingConfig, case_counts: dict[str, int], excluded: Sequence[str]
) -> str:
    """Markdown. `scores` are by case name, and `case_counts` by split."""
    by_title = {title: [case[title] for case in scores.values()] for title in (UNREGISTERED, LINEAR, *_TITLES, SOLVER)}
    published = {title: f"{error_mm:.2f}" for title, error_mm in _PUBLISHED_MM.items()}
    results = [
        [title, *(f"{value:.2f}" for value in average_scores(row_scores)), published.get(title, "")]
        for title, row_scores in by_title.items()
    ]
    ablations = [[name, *_compare_rows(by_title, *titles)] for name, titles in _ABLATIONS.items()]
    step_count = config.epochs * (config.steps_per_epoch or case_counts["training"])
    lines = [
        *_format_table(["Method", "Median error (mm)", "Mean error (mm)", "Robustness", "The paper's median"], results),
        *_format_table(["Step", "Change in median error (mm)", "Cases better", "p", "The paper's change"], ablations),
        f"Cases: {', '.join(f'{case_count} {split}' for split, case_count in case_counts.items())}.",
        *([f"Excluded as unusable: {', '.join(excluded)}."] if excluded else []),
        f"Each network (size {config.size}, {config.spacing} mm voxels) was trained once, for {step_count} steps.",
        "Figures are means over the test cases. p is Wilcoxon's over those cases, uncorrected, and does not cover the",
        "variation between trainings. The paper's figures are for the challenge's validation cases.",
    ]
    return "\n".join([*lines, ""])


def _compare_rows(scores: dict[str, list[LandmarkScore]], first: str, second: str) -> list[str]:
    before, after = (np.array([score.median_mm for score in scores[title]]) for title in (first, second))
    return [
        f"{np.mean(after - before):+.2f}",
        f"{np.sum(after < before)} of {len(after)}",
        f"{run_signed_rank_test(before, after).p:.2g}",
        f"{_PUBLISHED_MM[second] - _PUBLISHED_MM[first]:+.2f}" if _PUBLISHED_MM.keys() >= {first, second} else "",
    ]


def _format_table(header: list[str], rows: list[list[str]]) -> list[str]:
    return [*("| " + " | ".join(row) + " |" for row in (header, ["---"] * len(header), *rows)), ""]
