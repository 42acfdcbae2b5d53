"""What each line of a record may hold, so that damage is named on loading and never met later."""

from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, NotRequired, TypedDict

import msgspec
from msgspec import Meta

from linearbench.errors import UsageError, one_line
from linearbench.results.case import Case

DAMAGE = (msgspec.MsgspecError, UnicodeError, RecursionError)

Count = Annotated[int, Meta(ge=1, le=10**15)]
Bytes = Annotated[int, Meta(ge=0, le=10**18)]
Positive = Annotated[float, Meta(ge=1e-100, le=1e100)]
Amount = Annotated[float, Meta(ge=0)]
Mode = Literal["forward", "backward", "forward_backward"]
Dtype = Literal["float64", "float32", "bfloat16", "float16"]
Device = Annotated[str, Meta(pattern=r"^(cpu|cuda(:\d+)?)$")]
Status = Literal[
    "pending", "ok", "skipped_memory", "skipped_time", "out_of_memory", "no_backward",
    "wrong", "error", "crashed", "timeout", "killed",
]  # fmt: skip


class _Options(TypedDict, total=False):
    preset: Literal["quick", "default", "full", "kernels"]
    layers: list[str]
    reference: str
    shapes: list[tuple[Count, Count]]
    batch_sizes: list[Count]
    modes: list[Mode]
    devices: list[Device]
    dtypes: list[Dtype]
    threads: list[Count]
    seed: Bytes
    tf32: bool
    budget: Amount
    max_call: Amount
    input_shape: list[Count]
    surrogate_gradients: bool
    fuse: bool


class _Case(NamedTuple):
    layer: str
    reference: str
    device: Device
    dtype: Dtype
    threads: Count
    in_features: Count
    out_features: Count
    batch: Count
    mode: Mode
    input_shape: tuple[Count, ...] = ()


class _Versioned(TypedDict):
    version: Count


class _Header(TypedDict):
    started: str
    command: str
    options: _Options
    environment: dict[str, str | bool | int | dict[str, str] | None]
    layers: list[str]
    descriptions: NotRequired[dict[str, str]]
    cases: list[_Case]


_TIMES, _RATIOS = {"time_low_s", "time_s", "time_high_s"}, {"ratio_low", "ratio", "ratio_high"}
_EVENT_FIELDS: dict[str, Any] = {
    "case": Bytes,
    "status": Status,
    "detail": str,
    "backend": str,
    "checked_against": str,
    "noisy": bool,
    "one_product": bool,
    "spent_s": Amount,
    "error_over_bound": Amount | None,
    "visit": tuple[Annotated[list[Positive], Meta(min_length=1)], list[Positive]],
    "ceilings": dict[str, Positive],
    "sources": list[str],
    **dict.fromkeys(_TIMES | _RATIOS | {"kept_pages_s", "handover_s"}, Positive),
    **dict.fromkeys(("peak_bytes", "saved_bytes", "outside_bytes", "page_faults"), Bytes | None),
}
_Event = msgspec.defstruct(
    "Event", [(name, kind, msgspec.UNSET) for name, kind in _EVENT_FIELDS.items()], forbid_unknown_fields=True
)
_EVENTS = msgspec.json.Decoder(_Event)


def known_version(path: Path, content: bytes, newest: int) -> int:
    if (version := msgspec.json.decode(content, type=_Versioned)["version"]) > newest:
        raise UsageError(f"{path} has format {version}, but this linearbench reads {newest}: upgrade it")
    return version


def header(line: bytes) -> dict[str, Any]:
    found = msgspec.json.decode(line, type=_Header)
    cases = [Case(*values) for values in found["cases"]]
    unlisted = {name for case in cases for name in (case.layer, case.reference)} - set(found["layers"])
    _require(not unlisted, f"`layers` lacks {min(unlisted, default='')}")
    _require(len(set(cases)) == len(cases), "a case is listed twice")
    options = msgspec.json.decode(msgspec.json.encode(found["options"]))  # with lists, as it was stored
    return {**found, "options": options, "cases": cases}


def event(line: bytes, cases: int) -> dict[str, Any]:
    every = msgspec.structs.asdict(_EVENTS.decode(line))
    found = {name: value for name, value in every.items() if value is not msgspec.UNSET}
    if found.keys() - {"ceilings", "sources"}:
        _require(found.get("case", cases) < cases, "it names no case of this run")
    for group in _TIMES, _RATIOS:
        _require(len(group & found.keys()) in (0, 3), f"{', '.join(sorted(group))} belong together")
    layer, reference = found.get("visit", ((), ()))
    _require(len(reference) in (0, len(layer)), "the two sides of a visit differ in length")
    return found


def cause(error: BaseException) -> str:
    return one_line(error).partition(": ")[2]


def _require(holds: bool, otherwise: str) -> None:
    if not holds:
        raise msgspec.ValidationError(otherwise)
