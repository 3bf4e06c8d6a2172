"""Each metric's display name, its direction and its position in tables."""

from typing import NamedTuple

HIGHER, LOWER, NEITHER = 1, -1, 0
ACCURACY_METRICS = ("dice", "ssim", "landmark_error_mm")

_METRICS = {
    "dice": ("Dice", HIGHER),
    "ssim": ("SSIM", HIGHER),
    "landmark_error_mm": ("Landmark error (mm)", LOWER),
    "landmark_error_before_mm": ("Landmark error, linear only (mm)", NEITHER),
    "centrality_mm": ("Centrality (mm)", LOWER),
    "centrality_mm2": ("Centrality (mm\N{SUPERSCRIPT TWO})", LOWER),
    "folding_percent": ("Folding (%)", LOWER),
    "jacobian_sd": ("Jacobian SD", LOWER),
    "inverse_consistency_mm": ("Inverse consistency (mm)", LOWER),
    "stsr": ("STSR", NEITHER),
    "seconds": ("Time (s)", LOWER),
}
STSR_REMARK = (
    "STSR is 1 if the tumor keeps its share of the brain when the last scan is carried onto the first. "
    "A tumor that pushed should not keep it, so STSR is a score only where its volume was to be preserved."
)
_LABEL_ORDER = ["CSF", "GM", "WM", "tumor", "brain"]
_ARROWS = {HIGHER: " \N{UPWARDS ARROW}", LOWER: " \N{DOWNWARDS ARROW}", NEITHER: ""}


class Measure(NamedTuple):
    """A metric of a whole group, such as ("dice", "GM") or ("ssim", "")."""

    metric: str
    label: str

    @property
    def direction(self) -> int:
        """Which values are better. NEITHER for a descriptive or unknown metric."""
        return _METRICS.get(self.metric, ("", NEITHER))[1]

    @property
    def name(self) -> str:
        return ", ".join(filter(None, (_METRICS.get(self.metric, self)[0], self.label)))

    @property
    def title(self) -> str:
        """The name, with an arrow that points to better values."""
        return self.name + _ARROWS[self.direction]

    @property
    def column(self) -> str:
        return "_".join(filter(None, self))

    def get_sort_key(self) -> tuple[int, str, int, int, str]:
        """Known metrics and labels first; other labels by length and then text, so that 2 precedes 10."""
        position = [*_METRICS, self.metric].index(self.metric)
        return position, self.metric, [*_LABEL_ORDER, self.label].index(self.label), len(self.label), self.label
