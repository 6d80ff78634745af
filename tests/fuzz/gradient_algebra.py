"""Random programs for `gradients` whose oracle is `differences`.

`Algebra` has vectors, matrices, decompositions, complex numbers, structs, array expressions and
`grad`. `Cooperation` has shared memory, barriers and plane operations. `Tiles` are tile kernels.
All are launched several times, between copies, library calls and checkpoints.
"""

import re

import numpy as np

from tests.fuzz.gradient_programs import Writer

HELPERS = """import numpy as np
def of_singular_values(m, f):
    u, s, vh = np.linalg.svd(m)
    return u * f(s) @ vh
def of_eigenvalues(m, f):
    values, vectors = np.linalg.eigh(m + m.T)
    return vectors * f(values) @ vectors.T
def regular(m):
    return np.tanh(m) + 3.5 * np.eye(len(m))
def spring(v):
    return (np.sqrt(v @ v + 1) - 0.5) ** 2 + math.sin(v[0] * v[-1])
"""
# The forms of a scalar, a vector, a matrix, a complex number and a row of a tensor.
FORMS = {
    "S": """(<S>*<S>) (<S>-<S>) math.sin(<S>) (<V>@<V>) length(<V>+3) <V>.sum() <V>.prod() <V>[k%N]
        <V>.max() np.trace(<M>) np.linalg.det(<M>) <M>[k%N,i%N] <M>.mean() <Z>.real <Z>.imag
        abs(<Z>+4) np.angle(<Z>+4) np.linalg.slogdet(regular(<M>))[1] np.linalg.norm(<M>+2)
        <R>.sum() (<R>@<R>) <R>.var() <R>.min() np.logaddexp(<S>,<S>) np.clip(<S>,-0.4,0.9)
        np.linalg.svdvals(regular(<M>)).prod()""",
    "V": """(<V>+<V>) (<V>*<S>) (<V>*<V>) (<M>@<V>) (<V>@<M>) np.sin(<V>) normalize(<V>+3)
        np.linalg.solve(regular(<M>),<V>) <M>.diagonal() <M>[k%N] <M>.sum(0) <V>[::-1]
        np.where(<V>>0.7,<V>,<S>) np.maximum(<V>,<V>*0.9+0.07) np.cumsum(<V>) grad(spring)(<V>)
        np.sort(<V>)""",
    "M": """(<M>@<M>) (<M>-<M>) (<M>*<S>) <M>.T np.outer(<V>,<V>) np.diag(<V>) np.tanh(<M>)
        np.linalg.inv(regular(<M>)) np.linalg.cholesky(regular(0*w)+np.outer(u,u)) np.triu(<M>)
        polar(regular(<M>))[0] (np.linalg.qr(regular(<M>))[0]**2)
        np.einsum('ij,kj->ik',<M>,<M>)
        of_singular_values(regular(<M>),np.log) of_eigenvalues(<M>,np.sin)""",
    "Z": """(<Z>*<Z>) (<Z>+<S>) (<Z>/(<Z>*0.1+4)) np.exp(1j*<S>) <Z>.conjugate() np.sqrt(<Z>+5)
        np.log(<Z>+5) np.sin(<Z>*0.3) (<S>+1j*<S>) ((<Z>)**2) np.tanh(<Z>*0.1)""",
    "R": "(<R>*<S>) (<R>+<R>) (<R>*<R>) np.sin(<R>) (<R>-<R>.mean()) <R>[::-1] (table@table[k%4])",
}
LEAVES = {
    "S": "a b a b ps[i].mass table[i,k%4] rows[i,k%4]",
    "V": "u v u v ps[i].x",
    "M": "m w m ps[i].f",
    "Z": "z z zs[i]",
    "R": "table[i] table[k%4] table[:,i]",
}
TARGETS = {"S": "a b", "V": "u v", "M": "m w", "Z": "z"}


class Host(Writer):
    def program(self, parameters, launch, between, targets):
        steps = [launch, *([self.choice(between), launch] if self.chance(0.4) else [])]
        body = ["def step():", *(f"    {step}" for step in steps)]
        body += [self.choice(["step()", "step()", "run.checkpoint(step)"])]
        body += [self.choice(["step()", "run.checkpoint(step)"])] * self.chance(0.25)
        body += [f"return {self.choice(targets)}"]
        return [f"def program(run, {parameters}):", *(f"    {line}" for line in body)]


class Algebra(Host):
    """Unit `i` may read all of `table`, and change item `i` of the other tensors."""

    def write(self):
        self.n = self.choice([2, 2, 3])
        self.line("i, k = ABSOLUTE_POS, 1")
        self.line("a, b, z = table[i, 0], ps[i].mass, zs[i]")
        self.line("u, v = ps[i].x.copy(), ps[i].x * table[i, 1]")
        self.line("m, w = ps[i].f.copy(), ps[i].f.T * a")
        for _ in range(self.between(1, 3)):
            self.statement()
        self.line("ps[i].x, ps[i].f = np.sin(u + v), np.tanh(m + w)")
        self.line("zs[i] = z / (1 + abs(z + 4))")
        self.line("rows[i, 0] += math.sin(a * b + z.imag + m.sum() + u[0])")
        between = ["table[1:] = rows", "table[:3] = kernels.softmax(rows)", "zs[0] = 1j"]
        between += ["rows[...] = kernels.matmul(rows, table)", "ps[0] = ps[2]"]
        targets = ["ps", "zs", "rows", "rows", "kernels.sum(rows)", "kernels.layer_norm(rows)"]
        launch = "run.launch(kernel, 1, 3)(ps, zs, table, rows)"
        lines = [
            HELPERS,
            f"N = {self.n}",
            "@struct",
            "class Particle:",
            "    mass: REAL",
            "    x: Vector[REAL, N]",
            "    f: Matrix[REAL, N, N]",
            f"@cube(launch=True, reassociate={self.chance(0.3)})",
            "def kernel(ps: Array[Particle], zs: Tensor[COMPLEX],",
            "           table: Tensor[F], rows: Tensor[F]):",
            *self.lines,
            *self.program("ps, zs, table, rows", launch, between, targets),
        ]
        return "\n".join(lines)

    def arrays(self, floats):
        real, n = floats(1).dtype, self.n
        ps = np.zeros(3, [("mass", real), ("x", real, (n,)), ("f", real, (n, n))])
        ps["mass"], ps["x"], ps["f"] = floats(3), floats(3, n) - 0.6, floats(3, n, n) - 0.8
        ps["f"][0] = np.eye(n) if self.chance(0.5) else ps["f"][0]  # its values repeat
        return [ps, floats(3) + 1j * (floats(3) - 1), floats(4, 4) - 0.5, floats(3, 4)]

    def of(self, kind, depth=2):
        if depth <= 0 or self.chance(0.15):
            return self.choice(LEAVES[kind].split())
        form = self.choice(FORMS[kind].split())
        return re.sub("<(.)>", lambda found: self.of(found[1], depth - 1), form)

    def statement(self):
        kind, sort = self.random.random(), self.choice("SSVVMMZ")
        if kind < 0.3 and self.depth < 3:
            heads = [
                f"if {self.of('S', 1)} > 0.55:",
                "for k in range(i + 1):",
                "for k in range(2):",
            ]
            self.line(self.choice(heads))
            self.depth += 1
            for _ in range(self.between(1, 2)):
                self.statement()
            self.depth -= 1
        elif kind < 0.4:
            self.line(f"rows[i] {self.choice(['=', '+=', '*='])} np.sin({self.of('R')})")
        elif kind < 0.5:
            place = self.choice(["ps[i].mass", "u[k % N]", "m[k % N, i % N]", "ps[i].f[0, 1]"])
            self.line(f"{place} {self.choice(['=', '+=', '*='])} math.sin({self.of('S')})")
        else:
            name, squash = self.choice(TARGETS[sort].split()), "" if sort == "Z" else "np.sin"
            self.line(f"{name} = 0.5 * {name} + 0.4 * {squash}({self.of(sort)})")


class Cooperation(Host):
    """Cubes of four units, which are within one plane on every client."""

    def write(self):
        self.counters = ["t"]
        self.line("i, t = ABSOLUTE_POS, UNIT_POS")
        self.line("first, second = shared(F, 4), shared(F, 8)")
        self.line("a, b = x[i], state[i]")
        self.line("first[t], second[t], second[t + 4] = a, b, a * b")
        self.line("sync_cube()")
        for _ in range(self.between(2, 4)):
            self.statement()
        self.line("state[i] = math.sin(a + b + first[3 - t])")
        self.line("atomic_add(totals, CUBE_POS, a * b + second[2 * t])")
        launch = f"run.launch(kernel, 2, 4)(x, state, totals, {self.between(0, 3)})"
        between = ["x[:2] = totals", "x[...] = kernels.softmax(state)", "state[::2] = x[4:]"]
        lines = [
            "@cube(launch=True)",
            "def kernel(x: Array[F], state: Array[F], totals: Array[F], n: int):",
            *self.lines,
            *self.program("x, state, totals", launch, between, ["state", "totals"]),
        ]
        return "\n".join(lines)

    def arrays(self, floats):
        return [floats(8), floats(8), floats(2)]

    def index(self, size):
        k = self.choice(self.counters)
        return self.choice([f"(t + {k} + 1) % {size}", "3 - t", "t ^ 1", "t", "0", f"{k} % {size}"])

    def own(self):
        return self.choice(["a", "b", "a", "b", f"x[{self.index(8)}]", "F(0.4)"])

    def leaf(self):
        return self.choice([self.own(), f"first[{self.index(4)}]", f"second[{self.index(8)}]"])

    def value(self, leaf):
        while "stop_gradient" in (found := self.formula(leaf, self.between(1, 2))):
            pass
        return f"math.sin({found})"

    def statement(self):
        kind, v = self.random.random(), self.choice("ab")
        if kind < 0.25 and self.depth < 3:
            k = self.name("k")
            heads = [f"for {k} in range({count}):" for count in ("n", "2", "CUBE_POS + 1")]
            self.line(head := self.choice([*heads, "if CUBE_POS == 0:", "if x[0] > 0.8:"]))
            self.depth, counters = self.depth + 1, self.counters
            self.counters = counters + [k] * (head in heads)
            for _ in range(self.between(1, 3)):
                self.statement()
            if head in heads and self.chance(0.2):
                self.line("if plane_max(a) > 0.9:")
                self.line("    break")
            self.depth, self.counters = self.depth - 1, counters
        elif kind < 0.55:
            self.line("sync_cube()")
            forms = ["first[t] = {}", "second[2 * t] *= {}", "second[7 - t] += {}"]
            forms += ["atomic_add(first, t // 2, {})", "if t < 2: first[t] += first[t + 2] * {}"]
            forms += ["if a > b + 0.1: second[t] = {}"]
            self.line(self.choice(forms).format(self.value(self.own)))
            self.line("sync_cube()")
        elif kind < 0.8:
            forms = [f"plane_{x}({{}})" for x in ("sum", "prod", "max", "min")]
            forms += [f"plane_{x}clusive_{y}({{}})" for x in ("in", "ex") for y in ("sum", "prod")]
            forms += ["plane_shuffle({}, 2)", "plane_shuffle_xor({}, 1)"]
            self.line(f"{v} = 0.5 * {v} + {self.choice(forms).format(self.value(self.leaf))}")
        else:
            self.line(f"{v} {self.choice(['=', '+=', '*='])} {self.value(self.leaf)}")


TILE_FORMS = """(<>+<>) (<>*<>) (<>-<>.T) np.sin(<>) tile.tanh(<>) np.where(<>>0.6,<>,0.2)
    (<>-<>.sum(0)) (<>*<>.max(1,keepdims=True)) (<>+<>.mean()) (<>*(<>*0.3+1).prod(0)) <>.cumsum(1)
    (<>+<>.var(1)[:,None]) (<>+<>[1]) np.tril(<>) <>.reshape(N*N).reshape(N,N).T (<>+<>[:,1:2])
    np.concatenate([<>[1:],<>[:1]]) tile.maximum(<>,<>*0.9+0.07) tile.mma(<>,<>,<>) (<>@<>*0.2)"""


class Tiles(Host):
    """Instance `i` may read all of `x` and `w`, and change its own square of `state`."""

    def write(self):
        self.n = self.choice([3, 4, 4, 8])
        self.line("i, k = tile.index(0), 0")
        self.line("a, b = tile.load(x, (i, 0), (N, N)), tile.load(state, (i, 0), (N, N))")
        for _ in range(self.between(1, 3)):
            self.statement()
        self.line("tile.store(state, (i, 0), np.sin(a + b))")
        self.line("tile.atomic_add(totals, (tile.arange(N) // 2,), (a * b).sum(0))")
        launch = "run.launch(kernel, 2)(x, w, state, totals)"
        between = ["w[...] = state[:N]", "x[0] = totals", "x[...] = kernels.softmax(state[1:])"]
        lines = [
            "import numpy as np",
            f"N = {self.n}",
            "@tile.kernel",
            "def kernel(x: Tensor[F], w: Tensor[F], state: Tensor[F], totals: Tensor[F]):",
            *self.lines,
            *self.program("x, w, state, totals", launch, between, ["state", "totals"]),
        ]
        return "\n".join(lines)

    def arrays(self, floats):
        n = self.n
        return [floats(2 * n - 1, n) - 0.5, floats(n, n) - 0.8, floats(2 * n, n), floats(n)]

    def of(self, depth=2):
        if depth > 0 and not self.chance(0.15):
            return re.sub("<>", lambda _: self.of(depth - 1), self.choice(TILE_FORMS.split()))
        picked = "(tile.arange(N)[:, None] // 2 + k, N - 1 - tile.arange(N)[None, :])"
        loads = ["tile.load(w, (0, 0), (N, N))", f"tile.gather(x, {picked})", "(a * w[k, 1])"]
        return self.choice(["a", "b", "a", "b", "tile.load(state, (i, 0), (N, N))", *loads])

    def statement(self):
        kind, name = self.random.random(), self.choice("ab")
        if kind < 0.3 and self.depth < 3:
            self.line(self.choice(["for k in range(i + 1):", "if i == 0:", "if a.sum() > 2:"]))
            self.depth += 1
            self.statement()
            self.depth -= 1
        elif kind < 0.45:
            self.line(f"tile.store(state, (i, 0), np.sin({self.of()}))")
        else:
            self.line(f"{name} = 0.5 * {name} + np.sin({self.of()})")
