"""Times gradwright against the other ways to run a custom gradient on a CPU.

Much of its time goes into waiting for torch.compile.
"""

import argparse
import json
import os
import subprocess
import sys
import warnings

import report
from contenders import CONTENDERS
from functions import SIZES
from parts import PARTS, THREADED


def measure(part, threads):
    """Each part has a process of its own, so that none finds the allocator as another left it."""
    command = [sys.executable, __file__, *sys.argv[1:], "--child", part]
    environment = {**os.environ, "OMP_NUM_THREADS": str(threads)}
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as child:
        for line in child.stdout:
            row = {"part": part, "threads": threads, **json.loads(line)}
            print(report.progress(row), file=sys.stderr)
            yield row
    if child.returncode:
        sys.exit(f"{part} failed")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("-k", default="", help="only the Functions or models whose name contains this")
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--write", action="store_true", help="put the tables and the chart into docs/")
    parser.add_argument("--child", help=argparse.SUPPRESS)
    options = parser.parse_args()
    options.contenders += ["eager", "native"]
    if options.child:
        warnings.filterwarnings("ignore", module="torch")
        for row in PARTS[options.child](options):
            print(json.dumps(row), flush=True)
        return
    tables = {}
    for part in options.parts:
        rows = [row for threads in (options.threads if part in THREADED else [1]) for row in measure(part, threads)]
        tables |= report.TABLES[part](rows)
        if options.write and part == "functions":
            report.write_chart(rows)
    print("\n\n".join(tables.values()))
    if options.write:
        report.write_tables(tables)


if __name__ == "__main__":
    main()
