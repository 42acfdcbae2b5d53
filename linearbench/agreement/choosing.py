"""Decide what a layer is held to: nn.Linear's exact rules, another layer, or a float64 copy of itself."""

import warnings
from contextlib import suppress
from dataclasses import replace

import torch

from linearbench.agreement.calls import call
from linearbench.agreement.filling import Builder, Templates
from linearbench.agreement.judging import Mismatch, NoReference, judge
from linearbench.agreement.module_oracle import ModuleOracle
from linearbench.agreement.observer import Observer
from linearbench.agreement.oracles import LinearOracle
from linearbench.agreement.probes import Probes, Shape
from linearbench.agreement.standard import Standard
from linearbench.agreement.traits import Traits
from linearbench.copies import random_state_kept
from linearbench.errors import UsageError, one_line
from linearbench.layers import FORMULATIONS
from linearbench.results.case import SELF
from linearbench.subjects.discovery import called, smaller_example, subject
from linearbench.subjects.matching import matched
from linearbench.subjects.subject import Subject


@random_state_kept()
@torch.inference_mode(False)
@torch.enable_grad()
def standard_for(
    layer: Subject, reference: Subject | str | None, seed: int = 0, tf32: bool = False
) -> Standard:
    """`reference` may be SELF. None is nn.Linear for a layer with one weight, and SELF for any other."""
    with warnings.catch_warnings(action="ignore"):
        other = reference if isinstance(reference, Subject) else subject("linear")
        if (given := layer.example) and not other.example:
            other = other.on(given, layer.widths)
        is_self = is_held_to_itself(layer, reference)
        if smaller := smaller_example(layer, *[other] * (not is_self)):
            layer, other = replace(layer, example=smaller), replace(other, example=smaller)
        found = _against_itself(layer, seed, tf32) if is_self else _against(layer, other, seed, tf32)
        return replace(found, given=given if smaller else None)


def is_held_to_itself(layer: Subject, reference: object) -> bool:
    return reference == SELF or (reference is None and not layer.has_one_weight)


def _against_itself(layer: Subject, seed: int, tf32: bool) -> Standard:
    # Under its own names, and with the dtypes and the bias that its author chose.
    layer = replace(called(layer), slots=None, linear_slots={})
    build, templates, traits = _observed(Builder(layer, None, seed))
    return Standard(build, build, ModuleOracle(build, traits, True, tf32), traits, templates, is_self=True)


def _against(layer: Subject, reference: Subject, seed: int, tf32: bool) -> Standard:
    axis = layer.example.axis if layer.example else -1
    if not layer.has_rows and layer.example and reference.maker.source in FORMULATIONS.values():
        raise UsageError(
            f"{layer.name} does not map rows to rows, as {reference.name} does: try --reference self"
        )
    layer, reference, bias = matched(layer, reference)
    build, build_reference = Builder(layer, bias, seed), Builder(reference, bias, seed)
    # A fused form must do as its layer does, also where nn.Linear would not.
    is_twin = layer.is_fused and layer.maker is reference.maker
    if not is_twin and layer.has_one_weight and reference.has_one_weight and _is_linear(build_reference):
        return Standard(build, build_reference, LinearOracle(tf32, axis))
    reference = called(reference)
    build_reference, templates, traits = _observed(Builder(reference, bias, seed))
    layer = replace(
        layer,
        example=reference.example,
        positive=reference.positive,
        primed=layer.primed or build_reference.subject.primed,
    )
    if not layer.has_one_weight:
        with suppress(Exception):  # a layer that raises is for the trials to report
            own = Observer(Templates(Builder(replace(layer, slots=None), bias, seed)))
            traits = replace(traits, merges=traits.merges or own.switched()[1])
    oracle = ModuleOracle(build_reference, traits, False, tf32)
    return Standard(Builder(layer, bias, seed), build_reference, oracle, traits, templates)


def _observed(build: Builder) -> tuple[Builder, Templates, Traits]:
    try:
        observer = Observer(templates := Templates(build))
        if observer.settles_in_first_call():
            build = replace(build, subject=replace(build.subject, primed=True))
            observer = Observer(templates := Templates(build))
        return build, templates, observer.traits()
    except Exception as error:
        cause = error if isinstance(error, NoReference) else one_line(error)
        raise UsageError(
            f"{build.subject.name} does not run with other values in its parameters: {cause}"
        ) from error


def _is_linear(build: Builder) -> bool:
    """Whether a reference computes x W' + b, whatever its class."""
    reference = build.subject
    if reference.maker.source in FORMULATIONS.values():
        return True
    example = reference.example
    if example and example.axis != -1:
        return False
    for dtype in torch.float64, torch.float32:
        probes, shape = Probes(dtype, reference.device, 0), Shape(8, *reference.widths)
        try:
            for probe in probes.integers(shape), probes.significand(shape, "x", spread=False):
                probe = probe if build.bias else probe.having(bias=None)
                layer = build(shape.widths, reference.device, dtype)
                layer.load(probe.state)
                results = call(layer, probe)
                judge(probe, results, LinearOracle().expect(probe, probe.wanted(results)))
        except Mismatch:
            return False
        except Exception:
            continue
        return True
    return False
