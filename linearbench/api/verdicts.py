from collections.abc import Iterable

from linearbench.report import agreement_text
from linearbench.report.blocks import Block, Printable
from linearbench.results.verdicts import Preamble, Verdict


class Verdicts(Printable, list[Verdict]):
    """What `check` found. It prints as the command's report, and is true if `passed`."""

    def __init__(
        self, verdicts: Iterable[Verdict], preamble: Preamble, strict: bool, interrupted: bool = False
    ):
        super().__init__(verdicts)
        self.preamble, self.strict, self.interrupted = preamble, strict, interrupted

    @property
    def passed(self) -> bool:
        """Whether the command would exit with 0."""
        reproduced = all(example.as_published for example in self.preamble.examples)
        return reproduced and not self.interrupted and all(verdict.passes(self.strict) for verdict in self)

    def __bool__(self) -> bool:
        return self.passed

    def blocks(self) -> list[Block]:
        return agreement_text.report(list(self), self.preamble, self.interrupted)
