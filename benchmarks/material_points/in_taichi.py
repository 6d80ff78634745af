"""The simulation in Taichi."""

import numpy as np
import taichi as ti


@ti.data_oriented
class Simulation:
    def __init__(self, start, constants, device):
        ti.init(getattr(ti, device), offline_cache=False, log_level=ti.ERROR)
        self.cells, self.dt = constants["CELLS"], constants["DT"]
        self.mu, self.lame = constants["MU"], constants["LAMBDA"]
        self.gravity = ti.Vector(constants["GRAVITY"].tolist())
        self.x, self.v = (ti.Vector.field(3, ti.f32, len(start)) for _ in range(2))
        self.strain, self.flow = (ti.Matrix.field(3, 3, ti.f32, len(start)) for _ in range(2))
        self.grid, self.velocities = (ti.Vector.field(n, ti.f32, (self.cells,) * 3) for n in (4, 3))
        for name in start.dtype.names:
            getattr(self, name).from_numpy(np.ascontiguousarray(start[name]))
        self.wait = ti.sync

    @ti.func
    def weights(self, at):
        return ti.Matrix.rows([0.5 * (1.5 - at) ** 2, 0.75 - (at - 1) ** 2, 0.5 * (at - 0.5) ** 2])

    @ti.kernel
    def step(self):
        for p in self.x:
            f = self.strain[p] + self.dt * self.flow[p] @ self.strain[p]
            self.strain[p] = f
            u, s, v = ti.svd(f)
            volume = s[0, 0] * s[1, 1] * s[2, 2]
            stress = 2 * self.mu * (f - u @ v.transpose()) @ f.transpose()
            stress += self.lame * volume * (volume - 1) * ti.Matrix.identity(ti.f32, 3)
            affine = self.flow[p] - 4 * self.dt * self.cells**2 * stress
            first = int(self.x[p] * self.cells - 0.5)
            at = self.x[p] * self.cells - first
            w, velocity = self.weights(at), self.v[p]
            for i, j, k in ti.static(ti.ndrange(3, 3, 3)):
                m = velocity + affine @ ((ti.Vector([i, j, k]) - at) / self.cells)
                term = w[i, 0] * w[j, 1] * w[k, 2] * ti.Vector([m.x, m.y, m.z, 1.0])
                self.grid[first + ti.Vector([i, j, k])] += term
        for node in ti.grouped(self.grid):
            total = self.grid[node]
            v = total.xyz / ti.max(total.w, 1e-20) + self.dt * self.gravity
            at_wall = (node < 3) & (v < 0) | (node > self.cells - 4) & (v > 0)
            self.velocities[node] = ti.select(at_wall, 0.0, v)
            self.grid[node] = 0.0
        for p in self.x:
            first = int(self.x[p] * self.cells - 0.5)
            at = self.x[p] * self.cells - first
            w, v, flow = self.weights(at), ti.Vector.zero(ti.f32, 3), ti.Matrix.zero(ti.f32, 3, 3)
            for i, j, k in ti.static(ti.ndrange(3, 3, 3)):
                term = w[i, 0] * w[j, 1] * w[k, 2] * self.velocities[first + ti.Vector([i, j, k])]
                v += term
                flow += term.outer_product((ti.Vector([i, j, k]) - at) / self.cells)
            self.x[p] = self.x[p] + self.dt * v
            self.v[p], self.flow[p] = v, 4 * self.cells**2 * flow

    def particles(self):
        return {name: getattr(self, name).to_numpy() for name in ("x", "v", "strain")}
