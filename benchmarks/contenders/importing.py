"""Imports the module that the command line names, before anything else is imported."""

import sys
import time

if __name__ == "__main__":
    started = time.perf_counter()
    module = __import__(sys.argv[1])
    seconds = time.perf_counter() - started

    from benchmarks.contenders import probe

    probe.report("done", seconds=seconds, names=dir(module))
