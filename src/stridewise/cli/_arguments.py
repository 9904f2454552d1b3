"""The command line's grammar. Each option becomes a keyword argument of its subcommand's `run`."""

import argparse
from collections.abc import Callable, Sequence
from typing import NoReturn

import stridewise as sw
from stridewise.cli._terminal import printable
from stridewise.frontend import PRECISIONS

_MODEL = "an architecture's name in timm, such as efficientnet_b0; 'stridewise info' lists them"
_WEIGHTS = "a safetensors file, a folder, a Hugging Face repository id, or 'random'"
_DEVICE = "where to run: cpu, opencl, cuda or hip; 'stridewise info' says which work (default: cpu)"

NamedRanges = tuple[str, tuple[range, ...]]  # An input, and the lengths that each of its axes may have.


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(printable(message))  # argparse quotes unknown arguments as they came.


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = _Parser(prog="stridewise", description="Run and profile image classifiers and ONNX models.")
    parser.add_argument("--version", action="version", version=f"stridewise {sw.__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")

    option = command("classify", "print the five likeliest classes of each image").add_argument
    option(
        "images", nargs="+", metavar="IMAGE", help="a picture, such as a JPEG or HEIC, or a folder of them"
    )
    option("--model", dest="name", default="resnet18", help=f"{_MODEL} (default: resnet18)")
    option("--weights", metavar="W", help=f"{_WEIGHTS} (default: timm's ImageNet weights)")
    option("--device", metavar="D", default="cpu", help=_DEVICE)
    _add_precision(option)
    option("--profile", action="store_true", help="then print the time that each step took")

    option = command("profile", "time each step of a model").add_argument
    option("name", metavar="MODEL", help=f"an .onnx file, or {_MODEL}")
    option("--weights", metavar="W", default="random", help=f"{_WEIGHTS} (default: random)")
    option("--device", metavar="D", default="cpu", help=_DEVICE)
    _add_precision(option)
    _add_shapes(option)
    option("--calls", type=_positive, metavar="N", default=20, help="how many calls to time (default: 20)")
    option("--trace", metavar="FILE", help="also write a Chrome trace to this file")

    option = command("bench", "time an ONNX model beside the other runtimes that are installed").add_argument
    option("path", metavar="MODEL", help="an .onnx file")
    _add_precision(option)
    _add_shapes(option)
    option("--rounds", type=_positive, metavar="N", default=10, help="turns for each library (default: 10)")

    command("info", "print the version, the CPU, the threads, the devices, the cache and the models")

    cache = command("cache", "show, clear or fill the cache of kernels, plans and tuning records")
    actions = cache.add_subparsers(dest="action", metavar="ACTION")
    actions.add_parser("clear", help="remove every kernel, plan and tuning record")
    option = actions.add_parser("warm", help="plan a model and compile it ahead of time").add_argument
    option("name", metavar="MODEL", help=f"an .onnx file, or {_MODEL}")
    option("--weights", metavar="W", default="random", help=f"{_WEIGHTS} (default: random)")
    _add_precision(option)
    _add_shapes(option, _lengths, "; a length may be a range, FIRST:LAST or FIRST:LAST:STEP")
    option("--isa", dest="target", metavar="NAME", help="avx512, avx2, neon or generic (default: this CPU's)")

    options = parser.parse_args(argv)
    if options.command == "profile" and not is_onnx(options.name):
        for _, shape in options.shapes:
            if len(shape) != 4 or shape[1] != 3:
                parser.error(f"--shape must be four sizes with 3 channels, such as 1,3,224,224, not {shape}")
    return options


def is_onnx(model: str) -> bool:
    return model.lower().endswith(".onnx")


def _positive(text: str) -> int:
    if not text.strip().isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def _lengths(text: str) -> range:
    first, *others = map(_positive, text.split(":", 2))
    last, step = [*(others or [first]), 1][:2]
    if last < first:
        raise argparse.ArgumentTypeError(f"the range {text!r} ends before it starts")
    return range(first, last + 1, step)


def _add_precision(option: Callable[..., object]) -> None:
    meaning = "bfloat16 lets products round their factors, where that is faster (default: float32)"
    option("--precision", choices=PRECISIONS, default="float32", help=meaning)


def _add_shapes(
    option: Callable[..., object], length: Callable[[str], object] = _positive, more: str = ""
) -> None:
    def shape(text: str) -> tuple[str, tuple[object, ...]]:
        name, _, lengths = text.rpartition("=")
        return name, tuple(map(length, lengths.split(","))) if lengths else ()

    meaning = f"of the first input, or of the named one{more} (default: one sample, at the model's size)"
    form = "[NAME=]N,C,H,W"
    option("--shape", dest="shapes", type=shape, action="append", default=[], metavar=form, help=meaning)
