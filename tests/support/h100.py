"""Plans for an H100, made with no GPU and never run."""

from collections import namedtuple
from functools import partial
from types import SimpleNamespace
from unittest import mock

import numpy as np
from common import compile_with_symbols
from devices import H100

import stridewise as sw
import stridewise.models
from benchmarks import memory, operations
from benchmarks.rows import Layout, result_and_gradients
from stridewise.backends.gpu.backend import GpuBackend
from stridewise.backends.gpu.launch import Launch
from stridewise.lang.c import print_c
from stridewise.lang.dialects import CUDA, HIP
from stridewise.passes import pipeline
from stridewise.runtime import program

Step = namedtuple("Step", "name shape nbytes flops")


def backend_for(properties):
    return GpuBackend(SimpleNamespace(properties=properties, libraries=(), dialect=CUDA, kernels=list))


def keep_kernels(folder):
    """From now on each graph is also planned for an H100, and the folder gets each kernel's two texts."""
    backend, make_plan = backend_for(H100), pipeline.make_plan
    folder.mkdir(parents=True, exist_ok=True)

    def keep(launch):
        name = launch.source(CUDA).name
        if not (folder / f"{name}.cu").exists():
            traced = launch.trace()
            for dialect, suffix in ((HIP, "hip"), (CUDA, "cu")):
                text = print_c(traced, name, dialect, launch.group_size, launch.index)
                (folder / f"{name}.{suffix}").write_text(text)

    def for_both(outputs, specs, arguments, *others):
        planned = make_plan(outputs, specs, arguments, *others)
        plan, _ = make_plan(outputs, specs, arguments, backend, lambda node, _: node.primitive.algorithm)
        for launch in backend.launches(plan):
            if isinstance(launch, Launch):
                keep(launch)
        return planned

    pipeline.make_plan = for_both


def launches(fn, *args, properties=H100, varying=()):
    """Each step of the compiled function, with its launch. Each array's `varying` axes are symbols."""
    backend, compiled = backend_for(properties), compile_with_symbols(fn, varying)
    backend.link = lambda plan: [
        (Step(step.name, step.shape, step.nbytes, step.flops), launch)
        for step, launch in zip(plan.steps, backend.launches(plan))
    ]
    with mock.patch.object(program, "cpu_backend", return_value=backend):
        return _planned(compiled, args).linked


def kernel_names(launch):
    """Its own, and those of its parts."""
    name = launch.kernel.__name__
    return [name, *(part.kernel for part in (launch.schedule if name == "joined" else ()))]


def count_plans(fn, calls):
    """How many plans serve those calls, each a tuple of arguments."""
    compiled = sw.compile(fn)
    with mock.patch.object(program, "cpu_backend", return_value=backend_for(H100)), sw.profile() as profile:
        for args in calls:
            _planned(compiled, args)
    return profile.plans


def _planned(compiled, args):
    return compiled._entry(compiled._read(args, {})).program


def blank(shape, channels_last=False, dtype=np.float32):
    """Its pages are never touched."""
    layout = Layout(len(shape), channels_last)
    return np.empty([shape[axis] for axis in layout.to_memory_order], dtype).transpose(
        layout.from_memory_order
    )


def row(operation, channels_last, **options):
    """One of the benchmarks' operations, with all its gradients."""
    x, dy = (blank(shape, channels_last) for shape in (operation.x_shape, operation.y_shape))
    if isinstance(operation, operations.Convolution):
        fn, others = (
            partial(getattr(sw, operation.function_name), **operation.arguments),
            [blank(operation.w_shape)],
        )
    elif isinstance(operation, memory.Chain):
        fn, others = operation.formula(sw.sigmoid), operation.operands()
    else:
        fn, others = memory.our_function(operation), []
    return launches(partial(result_and_gradients, fn), dy, x, *others, **options)


def training_step(name="mobilenetv2_100", batch=64):
    model = stridewise.models.load(name, weights="random")

    def loss(params, state, images, labels):
        logits, state = model.apply(params, state, images, train=True)
        return sw.cross_entropy(logits, labels), state

    def step(params, *rest):
        (value, state), gradients = sw.value_and_grad(loss, has_aux=True)(params, *rest)
        return value, state, sw.tree_map(lambda p, g: p - 0.01 * g, params, gradients)

    return launches(step, model.params, model.state, blank((batch, 3, 224, 224)), np.zeros(batch, np.int64))


_OPERATIONS = operations.GROUPS["grouped"] | operations.GROUPS["dense"] | memory.OPERATIONS
WORKLOADS = {
    f"{name}, {layout}": partial(row, operation, layout == "last")
    for name, operation in _OPERATIONS.items()
    for layout in ("first", "last")
} | {"MobileNetV2 training": training_step}
