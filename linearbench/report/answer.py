"""The few sentences that a report opens with."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import geometric_mean

from linearbench.report.advice import CLEAR_LEAD
from linearbench.report.text import counted, listed, span
from linearbench.results.case import Setting
from linearbench.results.record import FAILED, Record, Row, by_setting
from linearbench.results.table import seconds, size, speed

_SETTINGS_TOLD = 3


def sentences(record: Record) -> list[str]:
    """Whether the layers agree, and then a paragraph for each of the first few settings."""
    settings = list(by_setting(record.rows).items())
    told = [text for setting, rows in settings if (text := _of_setting(setting, rows))]
    rest = len(told) - _SETTINGS_TOLD
    more = [f"The tables below have {counted(rest, 'more setting')}."] if rest > 0 else []
    return [*filter(None, [_agreement(record.rows)]), *told[:_SETTINGS_TOLD], *more]


def _agreement(rows: Sequence[Row]) -> str:
    failed = list(dict.fromkeys(row.case.layer for row in rows if row.status in FAILED))
    sound = [row for row in rows if row.peak_bytes is not None and row.case.layer not in failed]
    alike = [row for row in sound if not row.checked_against and row.case.layer != row.case.reference]
    parts = []
    if failed:
        count = counted(sum(row.status in FAILED for row in rows), "case")
        parts.append(f"{listed(failed)} gave wrong results or did not run in {count}, which have no figures.")
    if names := list(dict.fromkeys(row.case.layer for row in alike)):
        references = {row.case.reference for row in alike}
        reference = references.pop() if len(references) == 1 else "their references"
        parts.append(f"{listed(names)} gave the same results as {reference}, within rounding error.")
    return " ".join(parts)


def _of_setting(setting: Setting, rows: Sequence[Row]) -> str:
    layers = defaultdict(list)
    failed = {row.case.layer for row in rows if row.status in FAILED}
    for row in rows:
        if row.time_s and row.case.layer not in failed:
            layers[row.case.layer].append(row)
    means = {
        layer: geometric_mean(ratios)
        for layer, own in layers.items()
        if layer != setting.reference and (ratios := [row.ratio for row in own if row.ratio])
    }
    rivals = sorted((layer for layer in means if not layers[layer][0].checked_against), key=means.__getitem__)

    def pace(layer: str) -> str:
        ratios = sorted(row.ratio for row in layers[layer] if row.ratio)
        spread = f" on average ({span(speed(ratios[-1]), speed(ratios[0]))}, by case)" * (len(ratios) > 1)
        slow = f", so it takes {means[layer]:,.0f} times as long" * (means[layer] >= 10)
        return f"{speed(means[layer])} as fast as {setting.reference}{spread}{slow}"

    parts = []
    if rivals and means[rivals[0]] * CLEAR_LEAD < 1:
        parts.append(f"{rivals[0]} is the fastest overall: it is {pace(rivals[0])}.")
    elif rivals:
        lead = "{} is the fastest" if means[rivals[0]] > CLEAR_LEAD else "no layer clearly beats {}"
        closest = f"The closest is {rivals[0]}, which" if len(rivals) > 1 else rivals[0]
        parts.append(f"{lead.format(setting.reference)} overall. {closest} is {pace(rivals[0])}.")
    if len(rivals) > 1 and means[rivals[-1]] > CLEAR_LEAD:
        parts.append(f"The slowest is {rivals[-1]}, which is {pace(rivals[-1])}.")
    for layer, own in layers.items():
        if own[0].checked_against:
            times = sorted(row.time_s or 0 for row in own)
            cost = (
                f"is {pace(layer)}"
                if layer in means
                else f"takes {span(*map(seconds, (times[0], times[-1])))}"
            )
            parts.append(f"{layer}, which has a formula of its own, {cost}.")
    return f"For {setting}: {' '.join([*parts, *_memory(rows)])}" if parts else ""


def _memory(rows: Sequence[Row]) -> list[str]:
    """Of the case that needs most, if that is much more than the reference needs there."""
    peaks = {row.case: row.peak_bytes for row in rows if row.peak_bytes}
    case = max(peaks, key=peaks.__getitem__, default=None)
    if not case or not (usual := peaks.get(case._replace(layer=case.reference))) or peaks[case] < 2 * usual:
        return []
    return [
        f"{case.layer} needs the most memory: {size(peaks[case])} at batch {case.batch}, "
        f"where {case.reference} needs {size(usual)}."
    ]
