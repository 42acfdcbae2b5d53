"""The worker of `check`."""

from collections.abc import Sequence

from linearbench.agreement import notebook
from linearbench.agreement.check import Check
from linearbench.layers import FORMULATIONS
from linearbench.measure import machine
from linearbench.measure.environment import environment
from linearbench.results.verdicts import Preamble, Verdict
from linearbench.running.check_job import CheckJob, Trying
from linearbench.running.supervisor import Activity, Send
from linearbench.subjects.specs import Spec, fused_label


def work(send: Send, job: CheckJob) -> None:
    options = job.options
    machine.devices(options.devices)
    layers = options.chosen(list(FORMULATIONS))
    examples = [notebook.reproduce(spec) for spec in layers.values() if spec in FORMULATIONS]
    forms = [(name, False) for name in layers] + [(name, True) for name in layers if options.fuse]
    labels = {form: fused_label(form[0]) if form[1] else form[0] for form in forms}
    order = list(dict.fromkeys([*FORMULATIONS, *labels.values()]))
    send(Preamble(order, environment(options.seed), examples, options.devices))
    # All are loaded first, so that a mistyped SPEC is reported at once.
    due = [form for form in forms if not job.is_done(labels[form])]
    checks = [load(send, job, name, layers[name], options.reference, fused) for name, fused in due]
    for position, check in enumerate(checks, len(forms) - len(due)):
        give_verdicts(send, job, check, (position / len(forms), 1 / len(forms)))


def load(send: Send, job: CheckJob, name: str, layer: Spec, reference: Spec, fused: bool = False) -> Check:
    options = job.options
    reference_name = options.names(list(FORMULATIONS))[reference or "linear"]
    send(Activity(fused_label(name) if fused else name, Trying(reference_name)))
    example = job.example_input if job.example_input is not None else options.input_shape or None
    names = name, reference_name
    return Check.of(
        layer, reference or None, options.seed, names, example, options.surrogate_gradients, fused
    )


def give_verdicts(send: Send, job: CheckJob, check: Check, span: Sequence[float]) -> None:
    """`span` is where its part of the progress begins, and how large that is."""

    def announce(share: float, verdict: Verdict, trial: str) -> None:
        task = Trying(verdict.reference, verdict.device, verdict.dtype, trial)
        send(Activity(verdict.layer, task, f"{verdict.layer} {verdict.dtype}", span[0] + share * span[1]))

    for verdict in check.verdicts(job.options.devices, job.options.dtypes, announce=announce):
        if job.by_width:
            check.add_error_by_width(verdict)
        send(verdict)
