"""`python -m benchmarks [--slow] [NAME ...]` prints one Markdown table for each module."""

import argparse
import importlib
import pkgutil

import benchmarks
from benchmarks.harness import Row


def duration(seconds: float | None) -> str:
    if seconds is None:
        return ""
    unit, size = ("s", 1.0) if seconds >= 1 else ("ms", 1e-3)
    return f"{float(f'{seconds / size:.3g}'):g} {unit}"


def line(row: Row) -> str:
    ratio = f"{row.theirs / row.ours:.2f}x" if row.ours and row.theirs else ""
    cells = row.work, duration(row.ours), row.peer, duration(row.theirs), ratio, row.note
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--slow", action="store_true", help="run the long reproductions instead")
    options = parser.parse_args()
    every = [m.name for m in pkgutil.iter_modules(benchmarks.__path__) if m.name != "__main__"]
    for name in options.names or every:
        module = importlib.import_module(f"benchmarks.{name}")
        if run := getattr(module, "run_slow" if options.slow else "run", None):
            print(f"\n## {name}\n\n| Work | gameopt | Peer | Its time | Speed-up | Note |")
            print("|---" * 6 + "|")
            for row in run():
                print(line(row), flush=True)


if __name__ == "__main__":
    main()
