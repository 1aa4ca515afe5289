"""Print the verdicts' error rates beside their targets."""

from collections import Counter
from collections.abc import Mapping, Sequence

from benchmarks.measure import Target, print_table

from .labels import FAULT_FREE, NO_SOURCE, UHDM_SET, LabelledPhoto
from .sessions import InjectedPhoto, Verdict

MIN_UHDM_KEEP_RATE = 84 / 90
MAX_FALSE_ALARM_RATE = 0.03
MIN_DETECTION_RATE = 0.99

type Originals = Mapping[LabelledPhoto, Verdict]
type Injected = Sequence[tuple[InjectedPhoto, Verdict]]


def format_rate(outcomes: Sequence[bool]) -> str:
    return f"{sum(outcomes)} of {len(outcomes)} ({sum(outcomes) / len(outcomes):.1%})" if outcomes else "no photos"


def require_rate(description: str, outcomes: Sequence[bool], minimum: float) -> Target:
    is_met = bool(outcomes) and sum(outcomes) / len(outcomes) >= minimum
    return Target(description, f"at least {minimum:.1%}", format_rate(outcomes), is_met)


def list_detections(originals: Originals, injected: Injected) -> tuple[list[bool], list[bool]]:
    """Return whether each fault was flagged: for all, and for those whose original was kept (not a false alarm)."""
    return (
        [not verdict.is_kept for _, verdict in injected],
        [not verdict.is_kept for fault, verdict in injected if originals[fault.original].is_kept],
    )


def print_errors(originals: Originals, injected: Injected) -> None:
    print_table(
        ("set", "photo", "part", "label", "verdict", "reason"),
        [
            (photo.set_name, photo.path.name, photo.part, photo.label, verdict.fault or "keep", verdict.reason)
            for photo, verdict in originals.items()
            if verdict.is_kept != (photo.label == FAULT_FREE)
        ],
    )
    print_table(
        ("missed fault", "original", "parameters"),
        sorted(
            (fault.path.name, fault.original.path.name, fault.parameters)
            for fault, verdict in injected
            if verdict.is_kept
        ),
    )


def print_rates(originals: Originals, injected: Injected) -> None:
    rows = []
    for set_name in sorted({photo.set_name for photo in originals}):
        kept = [(photo.label, verdict.is_kept) for photo, verdict in originals.items() if photo.set_name == set_name]
        with_source = [is_kept for label, is_kept in kept if label != NO_SOURCE]
        fault_free = [is_kept for label, is_kept in kept if label == FAULT_FREE]
        faulty = [not is_kept for label, is_kept in kept if label not in (FAULT_FREE, NO_SOURCE)]
        rows.append((set_name, *map(format_rate, (with_source, fault_free, faulty))))
    print_table(("set", "kept", "fault-free kept", "real faults flagged"), rows)
    rows = []
    for kind in sorted({fault.kind for fault, _ in injected}):
        results = [(fault, verdict) for fault, verdict in injected if fault.kind == kind]
        codes = Counter(verdict.fault for _, verdict in results if not verdict.is_kept)
        summary = ", ".join(f"{code} {count}" for code, count in codes.most_common())
        rows.append((kind, *map(format_rate, list_detections(originals, results)), summary))
    print_table(("injected fault", "flagged", "flagged, original kept", "fault codes"), rows)


def evaluate_targets(originals: Originals, injected: Injected) -> list[Target]:
    fault_free = {photo: verdict for photo, verdict in originals.items() if photo.label == FAULT_FREE}
    uhdm_kept = [verdict.is_kept for photo, verdict in originals.items() if photo.set_name == UHDM_SET]
    # The rate cannot exceed the fault-free fraction unless real faults are kept.
    uhdm_fault_free_count = sum(photo.set_name == UHDM_SET for photo in fault_free)
    min_uhdm_rate = min(MIN_UHDM_KEEP_RATE, uhdm_fault_free_count / len(uhdm_kept))
    screen_kept = [verdict.is_kept for photo, verdict in fault_free.items() if photo.set_name != UHDM_SET]
    false_alarms = [not verdict.is_kept for verdict in fault_free.values()]
    has_few_false_alarms = sum(false_alarms) <= MAX_FALSE_ALARM_RATE * len(false_alarms)
    verdicts = [*originals.items(), *((fault.original, verdict) for fault, verdict in injected)]
    wrong_count = sum(verdict.is_kept and photo.is_wrong_source(verdict.source_name) for photo, verdict in verdicts)
    targets = [
        require_rate("UHDM photos kept", uhdm_kept, min_uhdm_rate),
        require_rate("Fault-free hand-held photos kept", screen_kept, 1),
        Target(
            "Fault-free photos flagged",
            f"at most {MAX_FALSE_ALARM_RATE:.1%}",
            format_rate(false_alarms),
            has_few_false_alarms,
        ),
        Target("Wrong sources kept", "none", f"{wrong_count} of {len(verdicts)}", wrong_count == 0),
    ]
    if injected:
        detections, detections_of_kept = list_detections(originals, injected)
        targets.append(require_rate("Injected faults flagged", detections, MIN_DETECTION_RATE))
        targets.append(require_rate("Injected faults flagged, original kept", detections_of_kept, MIN_DETECTION_RATE))
    return targets
