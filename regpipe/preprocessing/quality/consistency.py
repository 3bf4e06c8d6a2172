"""Whether a subject's sessions show the same head in the same contrast."""

from collections import Counter
from itertools import combinations

import numpy as np

from regpipe.preprocessing.quality.block_correlation import compute_block_correlation
from regpipe.preprocessing.rigid_alignment.groupwise import RigidAligner
from regpipe.preprocessing.rigid_alignment.search import HIGH_CORRELATION

_MIN_CORRELATION = 0.15
_MIN_BLOCK_CORRELATION = 0.68
_MAX_FAILED_LINKS = 3  # between two clusters, because a search that fails takes seconds
_CAUSES = "it may show another subject or contrast, or be badly degraded"


def find_inconsistent_sessions(aligner: RigidAligner) -> dict[int, str]:
    """The cause, by index, for each session outside the largest cluster of sessions that match."""
    clusters = _cluster_sessions(aligner)
    (largest, size), *others = Counter(clusters).most_common()
    if others and others[0][1] == size:
        cause = f"does not match the subject's other scans, and no majority shows which is wrong; {_CAUSES}"
        return dict.fromkeys(range(len(clusters)), cause)
    cause = f"does not match the subject's {size} scans that match each other; {_CAUSES}"
    return {index: cause for index, cluster in enumerate(clusters) if cluster != largest}


def find_unaligned_session(correlations: np.ndarray) -> dict[int, str]:
    """The cause, by index, for the session that correlates least with the others, if its rigid alignment failed."""
    worst = int(correlations.argmin())
    if correlations[worst] >= _MIN_CORRELATION:
        return {}
    if not correlations[worst]:
        return {worst: "does not match the other scans: they share too few voxels of normal tissue"}
    cause = f"does not match the other scans (correlation {correlations[worst]:.2f} after rigid alignment)"
    return {worst: f"{cause}; all scans must show the same subject and contrast"}


def _cluster_sessions(aligner: RigidAligner) -> list[int]:
    """A cluster number per session. Sessions share it if a chain of matching pairs links them."""
    indices, reference = range(len(aligner.scans)), aligner.reference_index
    # The alignment needs the reference's pairs in any case. Of the others, neighbors in time match best.
    clusters = [reference if index == reference or _is_match(aligner, reference, index) else index for index in indices]
    failed_pairs: list[tuple[int, int]] = []
    for a, b in sorted(combinations(set(indices) - {reference}, 2), key=lambda pair: abs(pair[1] - pair[0])):
        failure_count = sum({clusters[a], clusters[b]} == {clusters[i], clusters[j]} for i, j in failed_pairs)
        if clusters[a] == clusters[b] or failure_count >= _MAX_FAILED_LINKS:
            continue
        if _is_match(aligner, a, b):
            clusters = [clusters[a] if cluster == clusters[b] else cluster for cluster in clusters]
        else:
            failed_pairs.append((a, b))
    return clusters


def _is_match(aligner: RigidAligner, first: int, second: int) -> bool:
    affine, correlation = aligner.register_pair(first, second)
    if not _MIN_CORRELATION < correlation <= HIGH_CORRELATION:
        return correlation > HIGH_CORRELATION
    textures = aligner.scans[first].texture, aligner.scans[second].texture
    return compute_block_correlation(*textures, affine) >= _MIN_BLOCK_CORRELATION
