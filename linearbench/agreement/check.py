"""Put a layer through every trial and give a verdict."""

import itertools
import math
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from linearbench.agreement import observations, remarks
from linearbench.agreement.backends import inexact_backend
from linearbench.agreement.choosing import standard_for
from linearbench.agreement.diagnosis import likely_cause
from linearbench.agreement.examiner import Examiner
from linearbench.agreement.features import no_logs
from linearbench.agreement.judging import Inexact, Limited, Mismatch, NoReference
from linearbench.agreement.standard import Standard
from linearbench.agreement.trials import Trial, trials
from linearbench.copies import reseed
from linearbench.errors import UsageError, one_line
from linearbench.layers import FORMULATIONS
from linearbench.measure import machine
from linearbench.results.case import ITEMSIZES
from linearbench.results.notes import Note
from linearbench.results.properties import WHEN_RAISING, Property
from linearbench.results.verdicts import Finding, Verdict
from linearbench.subjects.discovery import Given, called, pair
from linearbench.subjects.inputs import Example
from linearbench.subjects.specs import Named
from linearbench.subjects.subject import Subject

Announce = Callable[[float, Verdict, str], None]  # before each trial: the share done, and its id
_SEVERITY = ("pass", "inexact", "limited", "fail")


@dataclass(frozen=True)
class Check:
    """One layer against one reference."""

    standard: Standard
    seed: int
    surrogate_gradients: bool
    hint: Note | None  # for wrong values, if the user named no reference
    arguments: str  # how to say all this to `assert_agrees`

    @classmethod
    def of(
        cls,
        layer: Given,
        reference: Given | None = None,
        seed: int = 0,
        names: tuple[str | None, str | None] = (None, None),
        example_input: Any = None,
        surrogate_gradients: bool = False,
        fused: bool = False,
    ) -> "Check":
        """A layer's `fused` form is held to the layer itself, unless there is another reference."""
        example = None if example_input is None else Example.of(example_input)
        with machine.apart("cpu"):
            own, other = pair(layer, reference, names, example)
            if fused:
                own, other = own.fused(), other if isinstance(other, Subject) else own
            standard = standard_for(own, other, seed)
        words = [_source(layer)]
        words += [f"reference={_source(reference, 'YOUR_REFERENCE')}"] if reference is not None else []
        words += (
            [f"example_input={example.shape if example.values is None else 'YOUR_INPUT'}"] if example else []
        )
        words += ["surrogate_gradients=True"] * surrogate_gradients + ["fuse=True"] * fused
        return cls(
            standard,
            seed,
            surrogate_gradients,
            Note.NOT_LINEAR if reference is None and not fused else None,
            ", ".join(words),
        )

    def verdicts(
        self,
        devices: Sequence[str] = (),
        dtypes: Sequence[str] = (),
        only: str = "",
        announce: Announce = lambda *_: None,
    ) -> Iterator[Verdict]:
        layer = self.standard.layer
        ours, own = layer.maker.source in FORMULATIONS.values(), str(layer.dtype).removeprefix("torch.")
        names = dtypes or (list(ITEMSIZES) if ours else list(dict.fromkeys([own, "float64"])))
        with machine.apart("cpu"):
            every = list(trials(self.standard, self.seed, self.surrogate_gradients))
        chosen = [trial for trial in every if only in ("", trial.topic, trial.id)]
        if not chosen:
            raise UsageError(f"there is no trial or property called {only!r} for {layer.name}")
        first = own if own in names and ours else names[0]
        places = list(itertools.product(machine.devices(devices), names))
        general = {trial.topic for trial in every} - {trial.topic for trial in every if not trial.once}
        failures: list[Finding] = []  # of the trials that run once, which hold for every dtype
        for position, (device, dtype) in enumerate(places):
            verdict = Verdict(layer.name, self.standard.reference_name, device, dtype)
            # A layer written for one dtype on one device is limited, not wrong, unless more was asked of it.
            optional = (not dtypes and dtype != own) or (not devices and device != layer.device)
            with machine.apart(device):
                due = [trial for trial in chosen if only or dtype == first or not trial.once]
                self._try(
                    due, verdict, optional and not ours, partial(announce, position / len(places), verdict)
                )
                if not only:
                    self._observe(verdict)
            if dtype == first:
                failures = [finding for finding in verdict.having("fail") if finding.property in general]
            elif not only:
                verdict.findings += failures
            remarks.add(verdict, self.standard, self.surrogate_gradients, self.hint, whole=not only)
            yield verdict

    def _try(
        self, chosen: Sequence[Trial], verdict: Verdict, optional: bool, begin: Callable[[str], None]
    ) -> None:
        found: dict[str, Finding] = {}
        reason, is_broken = "", False
        for trial in chosen:
            so_far = found.get(trial.topic, Finding(str(trial.topic), "pass"))
            if so_far.outcome == "fail" or (is_broken and trial.topic != Property.UNREGISTERED):
                continue
            begin(trial.id)
            try:
                finding = self._finding(trial, verdict)
            except NoReference as error:
                reason = reason or str(error)
                continue
            verdict.trials += 1
            found[trial.topic] = max(so_far, finding, key=lambda f: _SEVERITY.index(f.outcome))
            if verdict.trials == 1 and finding.raised and trial.topic == Property.VALUES:
                is_broken = True  # only an unregistered parameter, which may be why, is still looked for
                if optional:
                    found[trial.topic] = replace(finding, outcome="limited")
                    break
                called(self.standard.layer)  # raises if no call works at all
        if chosen and chosen[0].topic == Property.VALUES and Property.VALUES not in found:
            message = f"{verdict.reference} gives no answer in {verdict.dtype} on {verdict.device}: {reason}"
            if not optional:
                raise UsageError(f"the reference {message}")
            found = {
                Property.VALUES: Finding(
                    str(Property.VALUES), "limited", f"it was not checked, since {message}"
                )
            }
        if chosen and not found and not optional:
            raise UsageError(
                f"{chosen[0].topic} cannot be tried on {verdict.layer} in {verdict.dtype}: {reason}"
            )
        verdict.findings = list(found.values())

    def _finding(self, trial: Trial, verdict: Verdict) -> Finding:
        where = f'device="{verdict.device}", dtype="{verdict.dtype}", seed={self.seed}, only="{trial.id}"'
        rerun = f"import linearbench; linearbench.assert_agrees({self.arguments}, {where}, strict=True)"
        topic, attempt = trial.topic, partial(self._attempt, trial, verdict, self.standard)
        finding = partial(Finding, str(topic), rerun=rerun)
        try:
            verdict.error_over_bound = max(verdict.error_over_bound, attempt())
        except Mismatch as mismatch:
            message = f"{mismatch}, at {trial.name}"
            if trial.relative:
                self._require_better_reference(trial, verdict)
            if mismatch.evidence and (backend := inexact_backend(attempt, verdict.device)):
                return Finding(str(topic), "inexact", message, f"{backend} is inexact here, not the layer")
            cause = mismatch.cause or (
                likely_cause(mismatch.evidence, self.standard) if mismatch.evidence else ""
            )
            return finding("fail", message, cause or topic.cause, cure=mismatch.cure or topic.cure)
        except Inexact as fault:
            return Finding(str(topic), "inexact", f"{fault}, at {trial.name}", fault.cause, cure=fault.cure)
        except Limited as limit:
            self._require_better_reference(trial, verdict)
            return finding("limited", str(limit), limit.cause or topic.cause, cure=limit.cure or topic.cure)
        except NoReference:
            raise
        except (Exception, SystemExit) as error:
            if topic != Property.VALUES:
                self._require_better_reference(trial, verdict)
            message = f"it raises at {trial.name}: {one_line(error)}"
            cause, cure = WHEN_RAISING.get(topic, (topic.cause, topic.cure))
            return finding("fail" if trial.plain else "limited", message, cause, cure=cure, raised=True)
        return Finding(str(topic), "pass")

    def _attempt(self, trial: Trial, verdict: Verdict, standard: Standard) -> float:
        exam = self._examiner(verdict, trial.id, standard)
        try:
            with no_logs() if standard.layer.is_fused else nullcontext():
                trial.run(exam)
        except Exception as error:
            if type(error).__name__ != "FailOnRecompileLimitHit":
                raise
            # torch.compile has met too many shapes. Without fullgraph=True it would do just this.
            with torch.compiler.set_stance("force_eager"):
                trial.run(exam := self._examiner(verdict, trial.id, standard))
        if standard is self.standard and exam.unjudged:
            verdict.noted[Note.UNJUDGED] = ", ".join(sorted(exam.unjudged))
        return exam.worst

    def _require_better_reference(self, trial: Trial, verdict: Verdict) -> None:
        """Nothing is asked of a layer that the reference which its author gave cannot do."""
        if not (self.standard.is_self or self.standard.oracle.is_linear):
            try:
                self._attempt(trial, verdict, self.standard.with_reference_as_layer())
            except Exception as error:
                raise NoReference(one_line(error)) from error

    def _observe(self, verdict: Verdict) -> None:
        # Whatever makes this raise has been reported by a trial already.
        with suppress(Exception):
            exam = self._examiner(verdict, "", self.standard)
            verdict.repeats, verdict.batch_invariant = observations.repeatability(exam)
            if (
                self.standard.is_self
                and verdict.dtype == "float32"
                and observations.cancels_near_a_weight(exam)
            ):
                verdict.noted[Note.CANCELS_NEAR_A_WEIGHT] = ""

    def add_error_by_width(self, verdict: Verdict) -> None:
        """For the plot, and so only on request."""
        with suppress(Exception), machine.apart(verdict.device):
            points = observations.error_by_width(self._examiner(verdict, "", self.standard))
            verdict.error_by_width = [point for point in points if math.isfinite(sum(point)) and point[2]]

    def _examiner(self, verdict: Verdict, trial_id: str, standard: Standard) -> Examiner:
        """Each trial has a seed of its own, so that it gives the same numbers when run alone."""
        reseed(seed := zlib.crc32(f"{self.seed}/{trial_id}".encode()))
        return Examiner(standard, verdict.device, getattr(torch, verdict.dtype), seed)


def _source(layer: Given, otherwise: str = "YOUR_LAYER") -> str:
    layer = layer.source if isinstance(layer, Named) else layer
    if isinstance(layer, str):
        return repr(layer)
    module, name = getattr(layer, "__module__", "__main__"), getattr(layer, "__qualname__", "<>")
    return otherwise if "<" in name else name if module == "__main__" else repr(f"{module}:{name}")
