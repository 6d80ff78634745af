"""The simulation in Warp."""

import numpy as np
import warp as wp

wp.config.quiet = True
wp.set_module_options({"enable_backward": False})


def kernels(cells, dt, mu, lame, gravity):
    scale = float(cells)

    @wp.func
    def weights(at: wp.vec3):
        a, b, c = wp.vec3(1.5) - at, at - wp.vec3(1.0), at - wp.vec3(0.5)
        middle = wp.vec3(0.75) - wp.cw_mul(b, b)
        return wp.matrix_from_rows(0.5 * wp.cw_mul(a, a), middle, 0.5 * wp.cw_mul(c, c))

    @wp.kernel
    def to_grid(
        x: wp.array(dtype=wp.vec3),
        v: wp.array(dtype=wp.vec3),
        strain: wp.array(dtype=wp.mat33),
        flow: wp.array(dtype=wp.mat33),
        grid: wp.array3d(dtype=wp.vec4),
    ):
        p = wp.tid()
        f = strain[p] + dt * flow[p] @ strain[p]
        strain[p] = f
        u, s, w = wp.svd3(f)
        volume = s[0] * s[1] * s[2]
        stress = 2.0 * mu * (f - u @ wp.transpose(w)) @ wp.transpose(f)
        stress += lame * volume * (volume - 1.0) * wp.identity(3, float)
        affine = flow[p] - 4.0 * dt * scale * scale * stress
        first = wp.vec3i(x[p] * scale - wp.vec3(0.5))
        at = x[p] * scale - wp.vec3(first)
        weight = weights(at)
        velocity = v[p]
        for i in range(3):
            for j in range(3):
                for k in range(3):
                    m = velocity + affine @ ((wp.vec3(float(i), float(j), float(k)) - at) / scale)
                    term = weight[i, 0] * weight[j, 1] * weight[k, 2] * wp.vec4(m.x, m.y, m.z, 1.0)
                    wp.atomic_add(grid, first.x + i, first.y + j, first.z + k, term)

    @wp.kernel
    def push(grid: wp.array3d(dtype=wp.vec4), velocities: wp.array3d(dtype=wp.vec3)):
        i, j, k = wp.tid()
        node, total = wp.vec3i(i, j, k), grid[i, j, k]
        v = wp.vec3(total.x, total.y, total.z) / wp.max(total.w, 1e-20) + dt * gravity
        for axis in range(3):
            if (node[axis] < 3 and v[axis] < 0.0) or (node[axis] > cells - 4 and v[axis] > 0.0):
                v[axis] = 0.0
        velocities[i, j, k] = v
        grid[i, j, k] = wp.vec4(0.0)

    @wp.kernel
    def to_particles(
        x: wp.array(dtype=wp.vec3),
        v: wp.array(dtype=wp.vec3),
        flow: wp.array(dtype=wp.mat33),
        velocities: wp.array3d(dtype=wp.vec3),
    ):
        p = wp.tid()
        first = wp.vec3i(x[p] * scale - wp.vec3(0.5))
        at = x[p] * scale - wp.vec3(first)
        weight = weights(at)
        total, gradient = wp.vec3(0.0), wp.mat33(0.0)
        for i in range(3):
            for j in range(3):
                for k in range(3):
                    near = velocities[first.x + i, first.y + j, first.z + k]
                    term = weight[i, 0] * weight[j, 1] * weight[k, 2] * near
                    total += term
                    gradient += wp.outer(term, (wp.vec3(float(i), float(j), float(k)) - at) / scale)
        x[p] = x[p] + dt * total
        v[p] = total
        flow[p] = 4.0 * scale * scale * gradient

    return to_grid, push, to_particles


class Simulation:
    def __init__(self, start, constants, device):
        cells, *others = (constants[name] for name in ("CELLS", "DT", "MU", "LAMBDA"))
        self.kernels = kernels(cells, *others, wp.vec3(*constants["GRAVITY"]))
        types = {"x": wp.vec3, "v": wp.vec3, "strain": wp.mat33, "flow": wp.mat33}
        self.fields = {
            name: wp.array(np.ascontiguousarray(start[name]), dtype, device=device)
            for name, dtype in types.items()
        }
        self.grids = [wp.zeros((cells,) * 3, dtype, device=device) for dtype in (wp.vec4, wp.vec3)]
        self.device, self.wait = device, wp.synchronize

    def step(self):
        (x, v, strain, flow), (grid, velocities) = self.fields.values(), self.grids
        to_grid, push, to_particles = self.kernels
        wp.launch(to_grid, len(x), [x, v, strain, flow, grid], device=self.device)
        wp.launch(push, grid.shape, [grid, velocities], device=self.device)
        wp.launch(to_particles, len(x), [x, v, flow, velocities], device=self.device)

    def particles(self):
        return {name: field.numpy().copy() for name, field in self.fields.items()}
