"""The simulation in CUDA C, through CuPy: the same layout, and an SVD by four Jacobi sweeps."""

import cupy
import numpy as np

SOURCE = r"""
#define EACH(i) _Pragma("unroll") for (int i = 0; i < 3; i++)
struct Particle { float x[3], v[3], strain[3][3], flow[3][3]; };

// The product of the singular values, and u @ vh.
__device__ float polar(const float f[3][3], float rotation[3][3]) {
    float a[3][3], v[3][3], volume = 1;
    EACH(i) EACH(j) a[i][j] = f[j][i], v[i][j] = i == j, rotation[i][j] = 0;
    for (int sweep = 0; sweep < 4; sweep++) EACH(p) EACH(q) if (p < q) {
        float gap = 0, twice = 0;
        EACH(k) gap += a[q][k] * a[q][k] - a[p][k] * a[p][k], twice += 2 * a[p][k] * a[q][k];
        float adjacent = fabsf(gap) + sqrtf(gap * gap + twice * twice) + 1e-18f;
        float scale = rsqrtf(adjacent * adjacent + twice * twice);
        float c = adjacent * scale, s = (gap < 0 ? -twice : twice) * scale;
        EACH(k) {
            float x = a[p][k], y = a[q][k], z = v[p][k], w = v[q][k];
            a[p][k] = c * x - s * y, a[q][k] = s * x + c * y;
            v[p][k] = c * z - s * w, v[q][k] = s * z + c * w;
        }
    }
    EACH(k) {
        float square = a[k][0] * a[k][0] + a[k][1] * a[k][1] + a[k][2] * a[k][2];
        float scale = rsqrtf(square);
        volume *= square * scale;
        EACH(i) EACH(j) rotation[i][j] += a[k][i] * scale * v[k][j];
    }
    return volume;
}

__device__ int locate(const float x[3], float at[3], float w[3][3]) {
    int first = 0;
    EACH(d) {
        int n = x[d] * CELLS - 0.5f;
        first = first * CELLS + n, at[d] = x[d] * CELLS - n;
        w[0][d] = 0.5f * (1.5f - at[d]) * (1.5f - at[d]);
        w[1][d] = 0.75f - (at[d] - 1) * (at[d] - 1);
        w[2][d] = 0.5f * (at[d] - 0.5f) * (at[d] - 0.5f);
    }
    return first;
}

extern "C" __global__ void to_grid(Particle *__restrict__ particles, float *grid, int n) {
    int id = blockIdx.x * blockDim.x + threadIdx.x;
    if (id >= n) return;
    Particle p = particles[id];
    float f[3][3], rotation[3][3], affine[3][3], at[3], w[3][3];
    EACH(i) EACH(j) {
        f[i][j] = p.strain[i][j];
        EACH(k) f[i][j] += DT * p.flow[i][k] * p.strain[k][j];
        particles[id].strain[i][j] = f[i][j];
    }
    float volume = polar(f, rotation);
    EACH(i) EACH(j) {
        float stress = i == j ? LAMBDA * volume * (volume - 1) : 0;
        EACH(k) stress += 2 * MU * (f[i][k] - rotation[i][k]) * f[j][k];
        affine[i][j] = p.flow[i][j] - 4 * DT * CELLS * CELLS * stress;
    }
    int first = locate(p.x, at, w);
    EACH(i) EACH(j) EACH(k) {
        float weight = w[i][0] * w[j][1] * w[k][2];
        float offset[3] = {(i - at[0]) / CELLS, (j - at[1]) / CELLS, (k - at[2]) / CELLS};
        float *node = grid + 4 * (first + (i * CELLS + j) * CELLS + k);
        EACH(d) {
            float momentum = p.v[d];
            EACH(e) momentum += affine[d][e] * offset[e];
            atomicAdd(node + d, weight * momentum);
        }
        atomicAdd(node + 3, weight);
    }
}

extern "C" __global__ void push(float4 *__restrict__ grid, float *__restrict__ velocities, int n) {
    int id = blockIdx.x * blockDim.x + threadIdx.x;
    if (id >= n) return;
    float4 total = grid[id];
    int node[3] = {id / CELLS / CELLS, id / CELLS % CELLS, id % CELLS};
    float momentum[3] = {total.x, total.y, total.z};
    EACH(d) {
        float v = momentum[d] / fmaxf(total.w, 1e-20f) + (d == 1 ? DT * GRAVITY : 0);
        velocities[3 * id + d] = node[d] < 3 && v < 0 || node[d] > CELLS - 4 && v > 0 ? 0 : v;
    }
    grid[id] = make_float4(0, 0, 0, 0);
}

extern "C" __global__ void to_particles(
    Particle *__restrict__ particles, const float *__restrict__ velocities, int n
) {
    int id = blockIdx.x * blockDim.x + threadIdx.x;
    if (id >= n) return;
    Particle &p = particles[id];
    float at[3], w[3][3], v[3] = {}, flow[3][3] = {};
    int first = locate(p.x, at, w);
    EACH(i) EACH(j) EACH(k) {
        float weight = w[i][0] * w[j][1] * w[k][2];
        float offset[3] = {(i - at[0]) / CELLS, (j - at[1]) / CELLS, (k - at[2]) / CELLS};
        EACH(d) {
            float term = weight * velocities[3 * (first + (i * CELLS + j) * CELLS + k) + d];
            v[d] += term;
            EACH(e) flow[d][e] += term * offset[e];
        }
    }
    EACH(d) {
        p.x[d] += DT * v[d], p.v[d] = v[d];
        EACH(e) p.flow[d][e] = 4 * CELLS * CELLS * flow[d][e];
    }
}
"""
THREADS = 128


class Simulation:
    def __init__(self, start, constants, device):
        floats = {name: constants[name] for name in ("DT", "MU", "LAMBDA")}
        floats["GRAVITY"] = float(constants["GRAVITY"][1])
        options = [f"-D{name}={value!r}f" for name, value in floats.items()]
        self.module = cupy.RawModule(
            code=SOURCE, options=(*options, f"-DCELLS={constants['CELLS']}")
        )
        self.dtype, self.count, self.nodes = start.dtype, len(start), constants["CELLS"] ** 3
        self.state = cupy.asarray(start.view(np.float32))
        self.grid, self.velocities = (cupy.zeros(self.nodes * n, np.float32) for n in (4, 3))
        self.wait = cupy.cuda.Device().synchronize

    def _launch(self, name, n, *arrays):
        self.module.get_function(name)((-(-n // THREADS),), (THREADS,), (*arrays, np.int32(n)))

    def step(self):
        self._launch("to_grid", self.count, self.state, self.grid)
        self._launch("push", self.nodes, self.grid, self.velocities)
        self._launch("to_particles", self.count, self.state, self.velocities)

    def particles(self):
        return self.state.get().view(self.dtype)
