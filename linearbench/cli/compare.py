from argparse import Namespace

from linearbench.report.comparison_text import comparison_markdown
from linearbench.results.comparison import compare
from linearbench.results.record import load


def main(arguments: Namespace) -> int:
    old, new = load(arguments.old), load(arguments.new)
    changes = compare(old, new, arguments.threshold)
    print(comparison_markdown(old, new, changes, arguments.threshold, arguments.all))
    return 1 if any(change.regressed for change in changes) else 0
