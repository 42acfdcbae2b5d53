"""Put a layer through every trial and give a verdict."""

import itertools
import math
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from linearbench.agreement import observations
from linearbench.agreement.backends import inexact_backend
from linearbench.agreement.diagnosis import likely_cause
from linearbench.agreement.examiner import Examiner, Limited, shared_bias
from linearbench.agreement.judging import Mismatch
from linearbench.agreement.oracles import NoReference, Oracle, oracle_for
from linearbench.agreement.trials import PLAIN, Trial, trials
from linearbench.errors import UsageError, one_line
from linearbench.layers import FORMULATIONS
from linearbench.measure import machine, values
from linearbench.report.agreement_text import explain
from linearbench.results.case import ITEMSIZES
from linearbench.results.verdicts import Finding, Verdict
from linearbench.subjects.subject import Subject, subject

LayerSpec = str | Callable[..., Any]
Announce = Callable[[float, Verdict, str], None]  # before each trial: the share done, and its id
_SEVERITY = ("pass", "inexact", "limited", "fail")


@dataclass(frozen=True)
class Check:
    """One layer against one reference."""

    layer: Subject
    reference: Subject
    oracle: Oracle
    bias: bool
    seed: int
    arguments: str  # how to name the two to `assert_agrees`

    @classmethod
    def of(
        cls, layer: LayerSpec, reference: LayerSpec = "linear", seed: int = 0, name: str | None = None
    ) -> "Check":
        own, other = subject(layer, name), subject(reference)
        arguments = _source(layer) + ("" if reference == "linear" else f", reference={_source(reference)}")
        return cls(own, other, oracle_for(other), shared_bias(own, other), seed, arguments)

    def verdicts(
        self,
        devices: Sequence[str] = (),
        dtypes: Sequence[str] = (),
        only: str = "",
        announce: Announce = lambda *_: None,
    ) -> Iterator[Verdict]:
        ours = self.layer.factory in FORMULATIONS.values()
        names = dtypes or (list(ITEMSIZES) if ours else ["float32", "float64"])
        chosen = [
            trial for trial in trials(self.seed, self.oracle.is_linear) if only in ("", trial.topic, trial.id)
        ]
        if not chosen:
            raise UsageError(f"there is no trial or property called {only!r}")
        places = list(itertools.product(machine.devices(devices), names))
        for position, (device, dtype) in enumerate(places):
            verdict = Verdict(self.layer.name, self.reference.name, device, dtype)
            # A layer written for float32 on one device is limited, not wrong, unless more was asked of it.
            optional = (not dtypes and dtype != "float32") or (not devices and device != "cpu")
            forked = torch.random.fork_rng([] if device == "cpu" else [device])
            with machine.settings(device), forked, torch.inference_mode(False), torch.enable_grad():
                self._try(
                    chosen, verdict, optional and not ours, partial(announce, position / len(places), verdict)
                )
                if not only:
                    self._observe(verdict)
            yield verdict

    def _try(
        self, chosen: Sequence[Trial], verdict: Verdict, optional: bool, begin: Callable[[str], None]
    ) -> None:
        found: dict[str, Finding] = {}
        for trial in chosen:
            so_far = found.get(trial.topic, Finding(trial.topic, "pass"))
            if so_far.outcome == "fail":
                continue
            begin(trial.id)
            try:
                finding = self._finding(trial, verdict)
            except NoReference:
                continue
            verdict.trials += 1
            found[trial.topic] = max(so_far, finding, key=lambda f: _SEVERITY.index(f.outcome))
            if verdict.trials == 1 and finding.message.startswith("it raises") and trial.topic == PLAIN:
                found[PLAIN] = replace(finding, outcome="limited") if optional else finding
                break
        if not verdict.trials:
            raise UsageError(f"the reference {self.reference.name} does not run on {verdict.device}")
        if self.reference.bias_name and not self.layer.bias_name and "no bias" in found:
            found["bias"] = Finding("bias", "limited", "it has no bias, so it was checked without one")
        verdict.findings = list(found.values())

    def _finding(self, trial: Trial, verdict: Verdict) -> Finding:
        def attempt() -> float:
            exam = self._examiner(verdict, trial.id)
            try:
                trial.run(exam)
            except Exception as error:
                if type(error).__name__ != "FailOnRecompileLimitHit":
                    raise
                # torch.compile has met too many shapes. Without fullgraph=True it would do just this.
                with torch.compiler.set_stance("force_eager"):
                    trial.run(exam := self._examiner(verdict, trial.id))
            return exam.worst

        where = f'device="{verdict.device}", dtype="{verdict.dtype}", seed={self.seed}, only="{trial.id}"'
        rerun = f"import linearbench; linearbench.assert_agrees({self.arguments}, {where}, strict=True)"
        try:
            verdict.error_over_bound = max(verdict.error_over_bound, attempt())
        except Mismatch as mismatch:
            message = f"{mismatch}, at {trial.name}"
            if mismatch.evidence and (backend := inexact_backend(attempt, verdict.device)):
                return Finding(trial.topic, "inexact", message, f"{backend} is inexact here, not the layer")
            cause = likely_cause(mismatch.evidence, self.oracle) if mismatch.evidence else mismatch.cause
            return Finding(trial.topic, "fail", message, cause, rerun)
        except Limited as limit:
            return Finding(trial.topic, "limited", str(limit), rerun=rerun)
        except NoReference:
            raise
        except (Exception, SystemExit) as error:
            message = f"it raises at {trial.name}: {one_line(error)}"
            return Finding(trial.topic, "fail" if trial.plain else "limited", message, rerun=rerun)
        return Finding(trial.topic, "pass")

    def _observe(self, verdict: Verdict) -> None:
        # Whatever makes this raise has been reported by a trial already.
        with suppress(Exception):
            verdict.repeats, verdict.batch_invariant = observations.repeatability(self._examiner(verdict, ""))

    def add_error_by_width(self, verdict: Verdict) -> None:
        """For the plot, and so only on request."""
        with suppress(Exception), machine.settings(verdict.device), torch.random.fork_rng([]):
            points = observations.error_by_width(self._examiner(verdict, ""))
            verdict.error_by_width = [point for point in points if math.isfinite(sum(point))]

    def _examiner(self, verdict: Verdict, trial_id: str) -> Examiner:
        """Each trial has a seed of its own, so that it gives the same numbers when run alone."""
        seed = zlib.crc32(f"{self.seed}/{trial_id}".encode())
        torch.default_generator.manual_seed(seed)
        return Examiner(
            self.layer, self.oracle, self.bias, verdict.device, getattr(torch, verdict.dtype), seed
        )


def assert_agrees(
    layer: LayerSpec,
    *,
    reference: LayerSpec = "linear",
    device: str | torch.device | Sequence[str | torch.device] = (),
    dtype: str | torch.dtype | Sequence[str | torch.dtype] = (),
    strict: bool = False,
    seed: int = 0,
    only: str = "",
) -> list[Verdict]:
    """Raise AssertionError, with the report of `linearbench check`, unless the layer agrees.

    `layer` and `reference` are classes, factories or SPECs. `only` names one property or trial.
    """
    __tracebackhide__ = True
    devices, dtypes = values.listed(device, values.device), values.listed(dtype, values.dtype)
    verdicts = list(Check.of(layer, reference, seed).verdicts(devices, dtypes, only))
    if failed := [verdict for verdict in verdicts if not verdict.passes(strict)]:
        raise AssertionError(explain(failed))
    return verdicts


def _source(layer: LayerSpec) -> str:
    if isinstance(layer, str):
        return repr(layer)
    module, name = getattr(layer, "__module__", "__main__"), getattr(layer, "__qualname__", "<>")
    return "YOUR_LAYER" if "<" in name else name if module == "__main__" else repr(f"{module}:{name}")
