"""Whether each tumor mask belongs to its scan, rather than to another space, subject or session.

A valid mask may omit the edema, or include a cavity that looks like normal tissue, so a low overlap with the lesion
proves nothing. The checks look for a placement, or another session's mask, that explains the lesion much better.
"""

from collections.abc import Mapping, Sequence
from itertools import combinations, permutations

import numpy as np

from regpipe.core.resampling import resample_volume
from regpipe.core.volume import Volume, find_bounding_box
from regpipe.data.contrasts import PRIMARY_CONTRAST
from regpipe.data.session import Session
from regpipe.preprocessing.quality.lesion_map import SPACING_MM, LesionMap, average_neighbors
from regpipe.preprocessing.quality.series import CheckedSeries

TUMOR_MASK_CHECKS = ("tumor_mask", "doubtful_mask", "empty_mask", "empty_first_mask")

_FLIPPED_AXES = ((), (0,), (1,), (2,), (1, 2))  # the last turns LPS into RAS
_MIN_ML = 2
_MIN_FITTING_DICE = 0.65
_MIN_ENCLOSING_DICE = 0.5
_MIN_DICE_GAIN = 0.08
_MIN_SHIFT_MM = 5
_MIN_NORMAL_FRACTION = 0.7
_MAX_COVERED_FRACTION = 0.25
_MIN_COPY_DICE = 0.95
_MIN_LESION_RATIO = 1.4
_MIN_MISMATCH_ML = 20
_MIN_MISMATCH_FRACTION = 0.2
_MIN_MISMATCH_RATIO = 4

type LesionMaps = Mapping[int, LesionMap]


def check_tumor_masks(series: CheckedSeries, sessions: Sequence[Session], affines: Sequence[np.ndarray]) -> bool:
    """Returns whether a session is excluded. `affines` map a common space to each session.

    Only FLAIRs are checked, because other contrasts do not show the whole lesion.
    """
    maps = {
        index: LesionMap.from_scan(session.normalized)
        for index, session in enumerate(sessions)
        if session.tumor_mask and session.primary_contrast == PRIMARY_CONTRAST
    }
    dices = {index: _compute_dice(m.tumor, m.lesion) for index, m in maps.items()}
    series.add_measurements("lesion_dice", dices)
    misplaced = {index: cause for index, lesion_map in maps.items() if (cause := _explain_misplacement(lesion_map))}
    causes = misplaced | _find_swapped_masks(maps, dices, affines, series.names)
    if series.add_issues("tumor_mask", causes):
        return True
    maps = {index: lesion_map for index, lesion_map in maps.items() if index not in causes}
    for index, cause in _find_doubtful_masks(maps, dices, sessions, series.names).items():
        series.add_issues(_classify_doubtful_mask(maps[index], is_first=index == min(maps)), {index: cause}, "warning")
    return False


def _classify_doubtful_mask(lesion_map: LesionMap, is_first: bool) -> str:
    """The check's name, which decides the figures that are withheld."""
    # Expansion is measured around the later mask, so without the first it only has a wider interval.
    if is_first and lesion_map.measure_ml(lesion_map.tumor) < _MIN_ML:
        return "empty_first_mask"
    return "doubtful_mask" if lesion_map.tumor.any() else "empty_mask"


def _compute_dice(first: np.ndarray, second: np.ndarray) -> float:
    return float(2 * np.count_nonzero(first & second) / (np.count_nonzero(first) + np.count_nonzero(second) or 1))


def _find_swapped_masks(
    maps: LesionMaps, dices: Mapping[int, float], affines: Sequence[np.ndarray], names: Sequence[str]
) -> dict[int, str]:
    """The cause, by index, for each mask that belongs to another session. `affines` map a common space to each."""

    def measure_dice(owner: int, index: int) -> float:
        """The Dice of the mask of `owner` with the lesion of `index`, where either the headers or the heads align."""
        mask, target = Volume(maps[owner].tumor, maps[owner].grid), maps[index]
        matrices = (np.eye(4), affines[owner] @ np.linalg.inv(affines[index]))
        return max(_compute_dice(resample_volume(mask, target.grid, m).data, target.lesion) for m in matrices)

    causes = {}
    for pair in combinations([index for index in maps if dices[index] < 1 - _MIN_DICE_GAIN], 2):
        crossed = {index: measure_dice(owner, index) for owner, index in permutations(pair)}
        gain = min(crossed[index] - dices[index] for index in pair)
        if gain > _MIN_DICE_GAIN and max(crossed.values()) > _MIN_FITTING_DICE:
            for index, other in permutations(pair):
                causes[index] = (
                    f"the tumor masks of this scan and {names[other]} are swapped: each fits the other's lesion"
                )
    return causes


def _find_doubtful_masks(
    maps: LesionMaps, dices: Mapping[int, float], sessions: Sequence[Session], names: Sequence[str]
) -> dict[int, str]:
    """The cause, by index, for each mask that follows its lesion much less closely than another session's does."""
    mismatches_ml = {index: _measure_mismatch_ml(m) for index, m in maps.items()}
    fractions = {index: mismatches_ml[index] / (m.measure_ml(m.tumor | m.lesion) or 1) for index, m in maps.items()}
    causes = {}
    for index, other in permutations(maps, 2):
        if dices[index] > dices[other] - _MIN_DICE_GAIN:
            continue
        min_fraction = max(_MIN_MISMATCH_FRACTION, _MIN_MISMATCH_RATIO * fractions[other])
        if _has_lesion_changed(maps[index], maps[other]) and _has_same_mask(sessions[index], sessions[other]):
            causes[index] = f"its tumor mask equals that of {names[other]}, although the lesion has changed"
        elif (
            dices[other] > _MIN_FITTING_DICE
            and mismatches_ml[index] > _MIN_MISMATCH_ML
            and fractions[index] > min_fraction
        ):
            causes[index] = (
                f"its tumor mask differs from the visible lesion by {mismatches_ml[index]:.0f} ml, whereas that of "
                f"{names[other]} follows it; the mask may be of another session, or have other labels"
            )
    return causes


def _explain_misplacement(lesion_map: LesionMap) -> str | None:
    tumor, lesion = lesion_map.tumor, lesion_map.lesion
    tumor_ml, lesion_ml = lesion_map.measure_ml(tumor), lesion_map.measure_ml(lesion)
    if min(tumor_ml, lesion_ml) < _MIN_ML:
        return None
    core = average_neighbors(lesion) > 0.9  # unlike vessels and white matter hyperintensities
    is_missed = lesion_map.measure_ml(core) > _MIN_ML and tumor[core].mean() < _MAX_COVERED_FRACTION
    if is_missed and (normal_fraction := lesion_map.is_normal[tumor].mean()) > _MIN_NORMAL_FRACTION:
        return (
            f"{normal_fraction:.0%} of the tumor mask lies on normal tissue, and it misses a lesion of {lesion_ml:.0f} "
            "ml; the mask may be flipped, or be of another scan"
        )
    dice = 2 * lesion_map.measure_ml(tumor & (lesion | lesion_map.is_dark)) / (tumor_ml + lesion_ml)
    # A mask of the core alone is smaller than the lesion, and may fit the edema beside it fairly well.
    min_dice = max(_MIN_FITTING_DICE if tumor_ml < lesion_ml else _MIN_ENCLOSING_DICE, dice + _MIN_DICE_GAIN)
    if 2 * min(tumor_ml, lesion_ml) / (tumor_ml + lesion_ml) < min_dice:  # no placement can reach it
        return None
    best_dice, shift_mm, is_flipped = max(_find_best_placement(tumor, lesion, axes) for axes in _FLIPPED_AXES)
    if best_dice < min_dice or (shift_mm < _MIN_SHIFT_MM and not is_flipped):
        return None
    return (
        f"the tumor mask fits the lesion better when {'flipped and ' * is_flipped}moved by {shift_mm:.0f} mm (Dice "
        f"{best_dice:.2f} against {_compute_dice(tumor, lesion):.2f}); check that it is in this scan's space"
    )


def _find_best_placement(tumor: np.ndarray, lesion: np.ndarray, flipped: tuple[int, ...]) -> tuple[float, float, bool]:
    """The highest Dice over all translations of the flipped mask, that translation in mm, and whether it is flipped."""
    boxes, axes = (find_bounding_box(tumor), find_bounding_box(lesion)), (0, 1, 2)
    moving, fixed = np.flip(tumor[boxes[0]], flipped).astype(np.float32), lesion[boxes[1]].astype(np.float32)
    shape = tuple(-(-np.add(moving.shape, fixed.shape) // 8) * 8)
    overlaps = np.fft.irfftn(np.fft.rfftn(fixed, shape, axes) * np.fft.rfftn(moving, shape, axes).conj(), shape, axes)
    peak = np.array(np.unravel_index(overlaps.argmax(), shape))
    shift = np.where(peak < fixed.shape, peak, peak - shape) + [b.start - a.start for a, b in zip(*boxes, strict=True)]
    return 2 * overlaps.max() / (moving.sum() + fixed.sum()), SPACING_MM * float(np.linalg.norm(shift)), bool(flipped)


def _measure_mismatch_ml(lesion_map: LesionMap) -> float:
    """Lesion that lies well outside the mask, and normal tissue that lies well inside it and away from the lesion."""
    near_tumor, near_lesion = average_neighbors(lesion_map.tumor), average_neighbors(lesion_map.lesion)
    is_missed = (near_lesion > 0.7) & (near_tumor < 0.2)
    return lesion_map.measure_ml(is_missed | (lesion_map.is_normal & (near_tumor > 0.7) & (near_lesion < 0.2)))


def _has_lesion_changed(first: LesionMap, second: LesionMap) -> bool:
    smaller_ml, larger_ml = sorted(lesion_map.measure_ml(lesion_map.lesion) for lesion_map in (first, second))
    return larger_ml > max(_MIN_LESION_RATIO * smaller_ml, smaller_ml + _MIN_ML)


def _has_same_mask(first: Session, second: Session) -> bool:
    mask, other = first.normalized.tumor_mask, second.normalized.tumor_mask
    return _compute_dice(mask.data, resample_volume(other, mask.grid).data) > _MIN_COPY_DICE
