"""The command line. A suite is a module with `add_options(parser)` and `run(options) -> Report`."""

import argparse
import sys
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory

import benchmarks
from benchmarks import BenchmarkError
from benchmarks.options import add_common_options

SUITES = ["all", "models", "onnx", "startup", "operations", "memory", "small", "sweep", "training", "jax"]
SUITES += ["streams", "packages", "precision", "attention", "audio", "idioms", "contention", "growth"]
SUITES += ["torch_compile", "scaling", "opencl", "gpu", "gpu_host"]


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=benchmarks.__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    subparsers = parser.add_subparsers(dest="suite", required=True)
    for name in SUITES:
        suite = import_module(f"benchmarks.{name}")
        subparser = subparsers.add_parser(name, help=suite.__doc__, description=suite.__doc__)
        add_common_options(subparser)
        suite.add_options(subparser)
        subparser.set_defaults(run=suite.run)
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    with TemporaryDirectory(prefix="stridewise-benchmarks-") as temporary:
        options.work = options.work or Path(temporary)
        options.work.mkdir(parents=True, exist_ok=True)
        report = options.run(options)
    print(report.markdown(options))
    if options.json:
        report.save(options.json, options)


if __name__ == "__main__":
    try:
        main()
    except BenchmarkError as error:
        sys.exit(f"error: {error}")
