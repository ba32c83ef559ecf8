"""Check by image content that each photo belongs to its depth image, and re-pair the streams if not.

A pair is scored by the strength of the photo's edges under the occluding contours of the depth, or in a scene
without contours by how neighboring photos agree. Where sampled photos clearly fit other frames better, the
Viterbi algorithm finds each photo's offset from its stated frame.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from reconstruct.core.errors import InputError
from reconstruct.core.warnings import BuildWarning
from reconstruct.runtime.progress import track
from reconstruct.runtime.threads import prefetch_map
from reconstruct.scans.listing import Listing
from reconstruct.scans.pair_scores import (
    ContourScorer,
    FeatureRigidity,
    PairScorer,
    PhotoConsistency,
    Slot,
    TextureScorer,
    list_slots,
)
from reconstruct.scans.scan import Scan
from reconstruct.scans.validation import sample_indices

MIN_PHOTOS, SAMPLED_PHOTOS = 4, 10
NEAR_OFFSETS = range(-2, 3)
WIDE_OFFSETS, WIDELY_SEARCHED_PHOTOS = range(-45, 46), 3

# Contour scores. A photo of another view scores up to about 0.1, and the right one 0.1 to 0.5.
SHARP_SCORE, MIN_SCORE = 0.3, 0.13
MIN_GAIN = 1.7  # The ratio by which another frame must beat the stated one.
# Lower thresholds apply to an offset that nearly all sampled photos share.
MIN_COMMON_PHOTOS, MIN_COMMON_SCORE, MIN_COMMON_GAIN, MIN_SHARE_IMPROVED = 6, 0.1, 1.25, 0.75
DENSELY_SAMPLED_PHOTOS = 48  # Enough to find where a faint offset starts.
SWITCH_COST = 0.2  # The Viterbi cost of changing the offset from one photo to the next.
MAX_SWITCH_SHARE, MIN_REPAIRED_SHARE = 0.25, 0.66

# Texture scores. Real photos score 0.75 to 0.99 on their own frames, or less on a glossy table.
MIN_AGREEMENT, MIN_AGREEMENT_GAIN = 0.75, 0.25
MAX_MISMATCHED_AGREEMENT = 0.2  # A focal length that is off by a factor of two leaves more than this.
TEXTURE_OFFSETS = range(-6, 7)


def verify_pairs(scan: Scan, listing: Listing) -> Scan:
    """Return the scan with its photos re-paired to depth images by contours, and a warning if any moved.

    Raises:
        InputError: If the photos clearly show other frames, and no consistent offsets explain them.
    """
    slots = list_slots(scan, listing)
    photos = [place for place, slot in enumerate(slots) if slot.photo is not None]
    sizes = {frame.color_optics.size for frame in scan.stored}
    if len(photos) < MIN_PHOTOS or len(sizes) > 1 or not scan.color_frames:
        return scan
    scorer = ContourScorer(scan, slots)
    stated = [place for place in photos if slots[place].frame is not None]
    anchors = [stated[row] for row in sample_indices(len(stated), SAMPLED_PHOTOS)]
    displaced = _find_displaced(scorer, anchors)
    if len(displaced) < 2 or scorer.is_explained_by_registration(displaced):
        displaced = {}
    offsets = _align_streams(scorer, photos, displaced) if displaced else None
    if offsets is None and (common := _find_common_offset(scorer, anchors)):
        offsets = dict.fromkeys(photos, common)
    if offsets is None and (stretch := _find_displaced_run(scorer, stated, anchors)):
        offsets = _align_streams(scorer, photos, stretch)
    if offsets is not None:
        return _reassign_photos(scan, slots, offsets, scorer)
    if 2 * len(displaced) >= len(anchors):
        place, offset = next(iter(displaced.items()))
        photo, frame = slots[place].photo, slots[place + offset].frame
        assert photo is not None and frame is not None
        raise InputError(
            f"The photos of {scan.path} are not in the order of its depth images: for example, "
            f"{photo.path.name} shows the view of {scan.stored[frame].images.depth.path.name}. Give each "
            "photo its depth image's number. If they are right as they are, give --pairs stated."
        )
    return scan


def verify_pairs_by_texture(scan: Scan, listing: Listing) -> Scan:
    """Re-pair photos by texture if the depth has too few contours. The scan's convention must be resolved.

    Raises:
        InputError: If the photos' features clearly contradict the depth at every offset.
    """
    slots = list_slots(scan, listing)
    photos = [place for place, slot in enumerate(slots) if slot.photo is not None]
    stated = [place for place in photos if slots[place].frame is not None]
    if (scan.poses is not None and scan.has_few_views) or len(stated) < MIN_PHOTOS:
        return scan
    anchors = [stated[row] for row in sample_indices(len(stated), SAMPLED_PHOTOS)]
    contours = ContourScorer(scan, slots)
    if 2 * sum(contours.outline(place) is not None for place in anchors) >= len(anchors):
        return scan
    searches: list[tuple[type[PhotoConsistency | FeatureRigidity], range]] = [(FeatureRigidity, WIDE_OFFSETS)]
    if scan.poses is not None:  # Photo-consistency tells more, but is too slow for a wide search.
        searches.insert(0, (PhotoConsistency, TEXTURE_OFFSETS))
    for comparison, searched in searches:
        scorer = TextureScorer(scan, slots, comparison, contours)
        doubtful = [place for place in anchors if scorer.score(place, 0) < MIN_AGREEMENT]
        if len(doubtful) < 2:
            return scan
        displaced = _find_displaced_by_texture(scorer, doubtful, searched)
        offsets = _align_streams(scorer, photos, displaced) if len(displaced) >= 2 else None
        if offsets is None:
            continue
        # A wrong calibration lets a few photos agree at other frames by chance. Right offsets suit most.
        in_range = [place for place in anchors if _is_in_range(slots, place, offsets)]
        scores = np.array([scorer.score(place, offsets[place]) for place in in_range])
        if len(scores) >= MIN_PHOTOS and np.mean(scores > MIN_AGREEMENT) >= MIN_SHARE_IMPROVED:
            return _reassign_photos(scan, slots, offsets, scorer)
    matched = [score for place in anchors if (score := scorer.score(place, 0)) > 0]
    if len(matched) >= MIN_COMMON_PHOTOS and np.median(matched) < MAX_MISMATCHED_AGREEMENT:
        raise InputError(
            f"The photos of {scan.path} are not in the order of its depth images: the surface tilts one way "
            "in the photos and another in the depth. Give each photo its depth image's number, and check "
            "--intrinsics. If they are right as they are, give --pairs stated."
        )
    return scan


def _is_in_range(slots: list[Slot], place: int, offsets: dict[int, int]) -> bool:
    """Tell whether the photo at `place`, moved by its frame offset, still lies within the scan."""
    return 0 <= place + offsets[place] < len(slots)


def _find_displaced_by_texture(scorer: TextureScorer, places: list[int], offsets: range) -> dict[int, int]:
    """Return the frame offsets of the photos whose texture score is clearly better at another frame.

    Among many offsets one may fit a photo by chance, so a large offset counts only if it fits two photos.
    """
    scores = np.array([[scorer.score(place, offset) for offset in offsets] for place in places])
    is_better = scores > np.maximum(MIN_AGREEMENT, scores[:, [offsets.index(0)]] + MIN_AGREEMENT_GAIN)
    is_better &= np.isin(offsets, TEXTURE_OFFSETS) | (is_better.sum(axis=0) >= 2)
    bests = np.where(is_better, scores, 0).argmax(axis=1)
    return {
        place: offsets[best] for place, best, row in zip(places, bests, is_better, strict=True) if row.any()
    }


def _find_displaced(scorer: ContourScorer, anchors: list[int]) -> dict[int, int]:
    """Return the offsets of those sampled photos that clearly fit another frame better than their own."""
    stated = dict(zip(anchors, prefetch_map(lambda place: scorer.score(place, 0), anchors), strict=True))
    doubtful = [place for place in anchors if stated[place] < SHARP_SCORE and scorer.outline(place)]

    def search(places: Sequence[int], offsets: Sequence[int]) -> dict[int, int]:
        bests = prefetch_map(
            lambda place: max(offsets, key=lambda offset: scorer.score(place, offset)), places
        )
        return {
            place: best
            for place, best in zip(places, bests, strict=True)
            if scorer.score(place, best) > max(MIN_SCORE, MIN_GAIN * stated[place])
        }

    if len(doubtful) < 2:
        return {}
    displaced = search(doubtful, NEAR_OFFSETS)
    lost = [place for place in doubtful if stated[place] < MIN_SCORE]
    if len([place for place in lost if place not in displaced]) >= 2:
        far = search(_choose_for_wide_search(lost), WIDE_OFFSETS)
        if len(far) >= 2:
            agree = len(set(far.values())) == 1
            displaced = search(doubtful, [*NEAR_OFFSETS, *far.values()] if agree else WIDE_OFFSETS)
    return displaced


def _find_common_offset(scorer: ContourScorer, anchors: list[int]) -> int:
    """Return a frame offset that improves the sampled photos' scores taken together, or else 0."""
    anchors = [place for place in anchors if scorer.outline(place)]

    def score_all(places: list[int], offset: int) -> np.ndarray:
        return np.array([scorer.score(place, offset) for place in places])

    if len(anchors) < MIN_COMMON_PHOTOS or (stated := score_all(anchors, 0).mean()) >= SHARP_SCORE:
        return 0
    offsets = list(NEAR_OFFSETS)
    if stated < MIN_COMMON_SCORE:
        few = _choose_for_wide_search(anchors)
        offsets += sorted(WIDE_OFFSETS, key=lambda offset: -score_all(few, offset).sum())[:3]
    best = max(offsets, key=lambda offset: score_all(anchors, offset).sum())
    return best if best and _improves_most_photos(scorer, dict.fromkeys(anchors, best)) else 0


def _find_displaced_run(scorer: ContourScorer, stated: list[int], anchors: list[int]) -> dict[int, int]:
    """Return the frame offsets of a run of photos that lag or lead their depth, as after a dropped frame."""

    def score_near(places: list[int]) -> np.ndarray:
        return np.array([[scorer.score(place, offset) for offset in NEAR_OFFSETS] for place in places])

    unmoved = NEAR_OFFSETS.index(0)
    if sum(scorer.score(place, 0) < SHARP_SCORE for place in anchors) < 2:
        return {}
    # Scoring many photos is slow, so it is done only if another offset suits two sampled ones in a row.
    scores = score_near(anchors)
    sums = scores[1:] + scores[:-1]
    if not (sums.max(axis=1) > np.maximum(sums[:, unmoved], 2 * MIN_COMMON_SCORE)).any():
        return {}
    places = [stated[row] for row in sample_indices(len(stated), DENSELY_SAMPLED_PHOTOS)]
    path = _find_viterbi_path(score_near(places))
    stretch = {place: NEAR_OFFSETS[step] for place, step in zip(places, path, strict=True) if step != unmoved}
    return stretch if _improves_most_photos(scorer, stretch) else {}


def _improves_most_photos(scorer: ContourScorer, offsets: dict[int, int]) -> bool:
    """Tell whether the frame offsets improve most photos' scores, by more than a pixel shift would."""
    compared = {
        place: offset
        for place, offset in offsets.items()
        if scorer.outline(place) and scorer.outline(place + offset)
    }
    if len(compared) < MIN_COMMON_PHOTOS:
        return False
    before, after = np.transpose(
        [(scorer.score(place, 0), scorer.score(place, offset)) for place, offset in compared.items()]
    )
    return bool(
        after.mean() > max(MIN_COMMON_SCORE, MIN_COMMON_GAIN * before.mean())
        and np.mean(after > before) >= MIN_SHARE_IMPROVED
        and not scorer.is_explained_by_registration(compared)
    )


def _choose_for_wide_search(places: list[int]) -> list[int]:
    """Choose a few photos for the search over large frame offsets, avoiding the first and the last."""
    inner = places[1:-1] if len(places) > WIDELY_SEARCHED_PHOTOS + 1 else places
    return [inner[row] for row in sample_indices(len(inner), WIDELY_SEARCHED_PHOTOS)]


def _align_streams(scorer: PairScorer, photos: list[int], displaced: dict[int, int]) -> dict[int, int] | None:
    """Return each photo's frame offset by Viterbi, or None unless the `displaced` photos then fit well."""
    candidates = sorted({0, *(offset + step for offset in displaced.values() for step in (-1, 0, 1))})
    rows = track(photos, "Pairing photos with depth")
    scores = np.array([[scorer.score(place, offset) for offset in candidates] for place in rows])
    path = _find_viterbi_path(scores)
    offsets = dict(zip(photos, np.array(candidates)[path].tolist(), strict=True))
    moved = path != candidates.index(0)
    repaired = [
        scorer.score(place, offsets[place]) > MIN_REPAIRED_SHARE * scorer.score(place, best)
        for place, best in displaced.items()
    ]
    switches = np.diff(path) != 0
    if not moved.any() or np.mean(switches) > MAX_SWITCH_SHARE or np.mean(repaired) < MIN_REPAIRED_SHARE:
        return None
    before, after = scores[moved, candidates.index(0)], scores[moved, path[moved]]
    return offsets if after.mean() > MIN_COMMON_GAIN * max(before.mean(), 0) else None


def _find_viterbi_path(scores: np.ndarray) -> np.ndarray:
    """Return the column for each row that maximizes the total score, less SWITCH_COST for each change."""
    columns = np.arange(scores.shape[1])
    totals, sources = scores[0], []
    for row in scores[1:]:
        stays = totals >= totals.max() - SWITCH_COST
        sources.append(np.where(stays, columns, totals.argmax()))
        totals = np.where(stays, totals, totals.max() - SWITCH_COST) + row
    path = [int(totals.argmax())]
    for source in reversed(sources):
        path.append(int(source[path[-1]]))
    return np.array(path[::-1])


def _reassign_photos(scan: Scan, slots: list[Slot], offsets: dict[int, int], scorer: PairScorer) -> Scan:
    """Return the scan with each photo moved by its offset. If two land on one frame, the better fit stays."""
    by_frame = defaultdict(list)
    for place, offset in offsets.items():
        is_valid = slots[place].frame is not None or scorer.is_readable(place)
        if is_valid and _is_in_range(slots, place, offsets):
            by_frame[slots[place + offset].frame].append(place)
    photos = {}
    for frame, places in by_frame.items():
        if len(places) > 1:
            places.sort(key=lambda place: -scorer.score(place, offsets[place]))
        photos[frame] = slots[places[0]].photo
    stored = [
        replace(frame, images=replace(frame.images, color=photos.get(index)))
        for index, frame in enumerate(scan.stored)
    ]
    moves = [offset for offset in offsets.values() if offset]
    common = max(set(moves), key=moves.count)
    distance = f"{abs(common)} frame{'' if abs(common) == 1 else 's'} {'later' if common > 0 else 'earlier'}"
    text = (
        f"{len(moves)} of {len(offsets)} photos show another depth image than their names or times say, "
        f"mostly the one {distance}. They are paired by their content."
    )
    return replace(scan, stored=stored).with_warnings(BuildWarning("frame_pairing", text))
