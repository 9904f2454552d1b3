"""Random graphs in which values become sizes, under nested branches and loops.

Every value is a vector of whole floats, a count from 0 to 6, or a sequence of such vectors. So every operator
fits all the values of its kind, and every result is exact.
"""

import itertools
import random
import re

import numpy as np
from onnx_support import model

TYPES = {"V": "float[]", "N": "int64", "S": "seq(float[])"}

# V, N and S stand for a value of that kind, and a name with a dot for a new one. The last is the result.
STEPS = {
    "V": [
        ".a = Neg(V)",
        ".a = Identity(V)",
        ".a = Concat <axis = 0> (V, V)  .b = Slice(.a, zeros, sevens)",
        ".a = Cast <to = 1> (N)  .b = Add(V, .a)",
        ".a = ReduceSum(V)  .b = Clip(.a, low, high)  .c = Sub(V, .b)",
        ".a = Range(zero, N, one)  .b = Cast <to = 1> (.a)",
        ".a = Unsqueeze(N, zeros)  .b = Slice(V, .a, sevens)",
        ".a = Neg(N)  .b = Unsqueeze(.a, zeros)  .c = Slice(V, zeros, .b)",
        ".a = Unsqueeze(N, zeros)  .b = ReduceSum(V)  .c = Expand(.b, .a)",
        ".a = Shape(V)  .b = ConstantOfShape <value = float[1] {2}> (.a)",
        ".a = Greater(V, low)  .b = Compress(V, .a)",
        ".a = NonZero(V)  .b = Squeeze(.a, zeros)  .c = Cast <to = 1> (.b)",
        ".a = Concat <axis = 0> (V, w)  .b = Unsqueeze(N, zeros)  .c, .d = TopK(.a, .b)  .e = Abs(.c)",
        '.a = Concat <axis = 0> (V, w)  .b, "", "", .c = Unique(.a)  .d = Cast <to = 1> (.c)',
        ".a = Concat <axis = 0> (V, w)  .b = Gather(.a, N)  .c = Reshape(.b, ones)",
        ".a = Size(V)  .b = Div(.a, two)  .c = Unsqueeze(.b, zeros)  .d = Slice(w, .c, sevens)",
        ".a = Sub(seven, N)  .b = Sub(seven, .a)  .c = Unsqueeze(.a, zeros)  .d = Unsqueeze(.b, zeros)"
        "  .e = Concat <axis = 0> (.c, .d)  .f, .g = Split(w, .e)",
        ".a = SequenceAt(S, zero)",
        ".a = ConcatFromSequence <axis = 0> (S)  .b = Slice(.a, zeros, sevens)",
        ".a = Optional(V)  .b = OptionalGetElement(.a)",
    ],
    "N": [
        ".a = Size(V)  .b = Mod(.a, seven)",
        ".a = Shape(V)  .b = Squeeze(.a)  .c = Min(.b, two)",
        ".a = ReduceSum <keepdims = 0> (V)  .b = Cast <to = 7> (.a)  .c = Mod(.b, seven)",
        ".a = Add(N, N)  .b = Div(.a, two)",
        ".a = Less(N, N)  .b = Cast <to = 7> (.a)",
        ".a = Cast <to = 1> (N)  .b = Div(.a, high)  .c = Ceil(.b)  .d = Cast <to = 7> (.c)",
        ".a = Identity(N)",
        ".a = SequenceLength(S)  .b = Mod(.a, seven)",
    ],
    "S": [".a = SequenceConstruct(V, V)", ".a = SequenceInsert(S, V, zero)"],
}
CONSTANTS = {"zero": 0, "one": 1, "two": 2, "seven": 7, "zeros": [0], "ones": [1], "sevens": [7]}
CONSTANTS |= {"low": np.float32(-1), "high": np.float32(4), "w": np.float32([3, -1, 4, 0, -5, 2, 6])}


class Writer:
    """A scope lists the values of each kind that a node may read."""

    def __init__(self, seed):
        self.random, self.names = random.Random(seed), (f"v{n}" for n in itertools.count())

    def pick(self, scope, kind):
        return self.random.choice(scope[kind][-3:] if self.random.random() < 0.6 else scope[kind])

    def step(self, template, scope, kind):
        new = {name: next(self.names) for name in re.findall(r"\.[a-z]", template)}
        text = re.sub(r"\.[a-z]|\b[VNS]\b", lambda m: new.get(m[0]) or self.pick(scope, m[0]), template)
        scope[kind] = [*scope[kind], list(new.values())[-1]]
        return text

    def nodes(self, scope, count, depth):
        lines = []
        for kind in self.random.choices("VNS", (6, 4, 1), k=count):
            if depth and self.random.random() < 0.25:
                lines.append(
                    self.random.choice([self.branch, self.branch, self.loop, self.scan])(scope, depth)
                )
            else:
                lines.append(self.step(self.random.choice(STEPS[kind]), scope, kind))
        return "\n".join(lines)

    def graph(self, outer, inputs, kinds, depth, ports=("", ""), first=""):
        """Its inputs may shadow the names around it. `ports` and `first` go before its own text."""
        scope, declared = dict(outer), {}
        for kind in inputs:
            name = self.pick(outer, kind) if self.random.random() < 0.3 else None
            name = next(self.names) if name in (None, *declared, *CONSTANTS) or name in ports[0] else name
            scope[kind], declared[name] = [*scope[kind], name], kind
        lines, results = [first, self.nodes(scope, self.random.randint(1, 3), depth - 1)], {}
        for kind in kinds:
            lines.append(self.step(f".a = Identity({kind})", scope, kind))
            results[scope[kind][-1]] = kind
        return f"g ({ports[0]}{_ports(declared)}) => ({ports[1]}{_ports(results)}) {{ {' '.join(lines)} }}"

    def results(self, scope, kinds):
        names = [next(self.names) for _ in kinds]
        for kind, name in zip(kinds, names):
            scope[kind] = [*scope[kind], name]
        return ", ".join(names)

    def kinds(self):
        return self.random.choices("VNS", (6, 4, 1), k=self.random.randint(1, 3))

    def branch(self, scope, depth):
        kinds, test = self.kinds(), next(self.names)
        first = f"{test} = Less({self.pick(scope, 'N')}, {self.pick(scope, 'N')})"
        branches = ", ".join(f"{x}_branch = {self.graph(scope, '', kinds, depth)}" for x in ("then", "else"))
        return f"{first}  {self.results(scope, kinds)} = If({test}) <{branches}>"

    def loop(self, scope, depth):
        kinds, (count, turn, more, on) = self.kinds(), itertools.islice(self.names, 4)
        ports, inner = (f"int64 {turn}, bool {more}, ", f"bool {on}, "), scope | {"N": [*scope["N"], turn]}
        first = f"{count} = Min(two, {self.pick(scope, 'N')})"
        body = self.graph(inner, kinds, kinds, depth, ports, f"{on} = Identity({more})")
        starts = ", ".join(self.pick(scope, kind) for kind in kinds)
        return f'{first}  {self.results(scope, kinds)} = Loop({count}, "", {starts}) <body = {body}>'

    def scan(self, scope, depth):
        (row, gathered), start = itertools.islice(self.names, 2), self.pick(scope, "N")
        first = f"{row} = Range({start}, seven, two)"
        body = self.graph(scope, "NN", "NN", depth)
        scan = f"{self.results(scope, 'N')}, {gathered} = Scan({start}, {row})"
        last = f"{self.results(scope, 'V')} = Cast <to = 1> ({gathered})"
        return f"{first}  {scan} <num_scan_inputs = 1, body = {body}>  {last}"


def _ports(kinds):
    return ", ".join(f"{TYPES[kind]} {name}" for name, kind in kinds.items())


def random_program(seed, count=8, depth=2):
    """A model, and some calls of it: each with the names of some outputs, and a feed."""
    writer, rng = Writer(seed), np.random.default_rng(seed)
    scope = {"V": ["w", "y", "x"], "N": ["two", "n"], "S": ["s"]}
    nodes = writer.nodes(scope, count, depth)
    outputs = {name: kind for kind, first in zip("VNS", (3, 2, 1)) for name in scope[kind][first:][-3:]}
    graph = f"(float[a] x, float[b] y, int64 n, seq(float[]) s) => ({_ports(outputs)}) {{ {nodes} }}"

    def vector():
        return rng.integers(-3, 4, rng.integers(0, 7)).astype(np.float32)

    def call():
        feed = {"x": vector(), "n": np.array(rng.integers(7)), "s": [vector(), vector()]}
        return feed | ({"y": vector()} if rng.random() < 0.7 else {})

    calls = [(list(outputs)[skipped:], call()) for skipped in (0, 0, 0, len(outputs) // 2)]
    return model(graph, y=np.float32([1, 0, -2]), **CONSTANTS), calls
