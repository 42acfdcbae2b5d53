"""A sum that is split among threads, since its output is too small to share out."""

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from linearbench.kernels import tiles
from linearbench.kernels.cpu.schedule import Kernel
from linearbench.kernels.expression import Axis, node
from linearbench.kernels.problem import Launch, Problem, Result


def unfinished(kernel: Kernel, operands: int) -> Kernel:
    """The kernel that gives each term's bare totals, for each piece of `depth`."""
    results, arrays = list[Result](), list(kernel.arrays[:operands])
    for result, storage in zip(kernel.results, kernel.arrays[operands:], strict=True):
        if result not in kernel.in_tile:
            results.append(result)
            arrays.append(storage)
            continue
        for term in result.terms:
            total = node("total", term.dtype, detail=0, axes=result.axes)
            results.append(replace(result, terms=(term,), finish=total, stored_as=None))
            arrays.append(storage._replace(dtype=term.dtype))
    return replace(kernel, results=tuple(results), arrays=tuple(arrays))


def joined(problem: Problem, split: Axis, pieces: int, launch: Launch) -> Launch:
    """Run an `unfinished` kernel, and then add up its pieces."""

    def run(operands: Sequence[Tensor], outputs: Sequence[Tensor], numbers: Sequence[float]) -> bool:
        targets, totals = list[Tensor](), {}
        for result, output in zip(problem.results, outputs, strict=True):
            if result.over == split:
                shape = problem.sizes[Axis.BATCH], pieces, *(problem.sizes[axis] for axis in result.axes)
                totals[result] = [output.new_empty(shape, dtype=term.dtype) for term in result.terms]
            targets += totals.get(result, [output])
        is_done = launch(operands, targets, numbers)
        for result, output in zip(problem.results, outputs, strict=True):
            if result in totals:
                tiles.finish(
                    problem, result, operands, [own.sum(1) for own in totals[result]], output, numbers
                )
        return is_done

    return run
