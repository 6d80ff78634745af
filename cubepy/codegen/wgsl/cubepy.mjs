// Launches the kernels of `cubepy export --target wgsl` on a WebGPU device. It has no dependencies.
//
//     import { load } from "./aot/cubepy.mjs";
//
//     const gpu = await load();
//     const x = gpu.array(new Float32Array([1, 2, 3]));
//     gpu.kernels.scale.forall(3, { x, by: 2 });
//     console.log(await x.read());

const INDEX = "wgsl-modules.json";
// By type: the typed array that holds it, and how many of that array's elements make one item.
const TYPES = new Map([
  ["f32", [Float32Array, 1]],
  ["i32", [Int32Array, 1]],
  ["u32", [Uint32Array, 1]],
  ["i64", [BigInt64Array, 1]],
  ["u64", [BigUint64Array, 1]],
  ["i16", [Int16Array, 1]],
  ["u16", [Uint16Array, 1]],
  ["i8", [Int8Array, 1]],
  ["u8", [Uint8Array, 1]],
  ["f64", [Float64Array, 1]],
  ["f16", [globalThis.Float16Array ?? Uint16Array, 1]],
  ["bf16", [Uint16Array, 1]],
  ["f8e4m3", [Uint8Array, 1]],
  ["f8e5m2", [Uint8Array, 1]],
  ["bool", [Uint8Array, 1]],
  ["c64", [Float32Array, 2]],
]);
// The bits of each float's exponent and fraction.
const FLOATS = { f64: [11, 52], f32: [8, 23], f16: [5, 10], bf16: [8, 7], f8e4m3: [4, 3], f8e5m2: [5, 2] };
const WRITERS = { i32: "setInt32", u32: "setUint32", f32: "setFloat32", f64: "setFloat64" };
const LIMITS = [
  "maxBufferSize",
  "maxStorageBufferBindingSize",
  "maxStorageBuffersPerShaderStage",
  "maxComputeWorkgroupStorageSize",
  "maxComputeInvocationsPerWorkgroup",
  "maxComputeWorkgroupSizeX",
  "maxComputeWorkgroupSizeY",
  "maxComputeWorkgroupSizeZ",
];
// WebGPU's flags. Not every host has them as globals.
const MAP_READ = 1, COPY_SRC = 4, COPY_DST = 8, STORAGE = 128, COMPUTE = 4;
const PADDING = 16; // a kernel may move this many bytes at once

const product = (sizes) => sizes.reduce((a, b) => a * b, 1);
const roundUp = (size, step) => Math.ceil(size / step) * step;
const isTensor = (leaf) => leaf.kind === "array" || leaf.kind === "tensor";

/**
 * A fault in a checked kernel. `kind` is index, division, assert, value or device.
 * After a `raise`, `exception` is the name of Python's class.
 */
export class KernelError extends Error {
  constructor(message, kind, exception) {
    super(exception ? `${exception}: ${message}` : message);
    Object.assign(this, { name: "KernelError", kind, exception });
  }
}

/** The export at `url`, which is by default this file's folder, on `device` or the best one. */
export async function load({ device, url = new URL(".", import.meta.url) } = {}) {
  const here = globalThis.location?.href ?? globalThis.process?.getBuiltinModule("url").pathToFileURL("./");
  const folder = new URL(String(url).replace(/\/?$/, "/"), here);
  const read = (name) => readText(new URL(encodeURIComponent(name), folder));
  const names = JSON.parse(await read(INDEX));
  const modules = await Promise.all(names.map(async (name) => ({
    manifest: JSON.parse(await read(`${name}.json`), keepingLongs),
    code: await read(`${name}.wgsl`),
  })));
  return new Client(device ?? (await requestDevice()), modules);
}

/** An integer that a Number would round becomes a BigInt. */
function keepingLongs(_, value, context) {
  return !Number.isSafeInteger(value) && /^-?\d+$/.test(context?.source) ? BigInt(context.source) : value;
}

async function readText(url) {
  const files = url.protocol === "file:" && globalThis.process?.getBuiltinModule("fs/promises");
  if (files) return files.readFile(url, "utf8");
  const response = await fetch(url);
  if (!response.ok) throw new Error(`cannot read ${url}: ${response.status}`);
  return response.text();
}

/** A device with the highest limits that its adapter allows, and subgroups if it has them. */
export async function requestDevice(gpu = globalThis.navigator?.gpu) {
  const adapter = await gpu?.requestAdapter({ powerPreference: "high-performance" });
  if (!adapter) throw new Error("WebGPU is not available: a page needs HTTPS or localhost, and a GPU");
  return adapter.requestDevice({
    requiredFeatures: ["subgroups"].filter((name) => adapter.features.has(name)),
    requiredLimits: Object.fromEntries(LIMITS.map((name) => [name, adapter.limits[name]])),
  });
}

/** Contiguous items in `buffer`, a GPUBuffer, in row-major order. */
export class Tensor {
  constructor(client, buffer, type, shape, bytes) {
    Object.assign(this, { client, buffer, type, shape, bytes, size: product(shape) });
  }

  /** Waits for the launches so far, throws any fault, and gives a typed array. */
  async read() {
    const [bytes] = await Promise.all([this.client.download(this.buffer, this.bytes), this.client.sync()]);
    return new (TYPES.get(this.type)?.[0] ?? Uint8Array)(bytes);
  }

  /** Replaces the items with those of a typed array, after the launches so far. */
  write(data) {
    checkItems(data, this.type);
    if (data.byteLength !== this.bytes) {
      throw new RangeError(`this tensor has ${this.bytes} bytes, not ${data.byteLength}`);
    }
    const words = new Uint8Array(roundUp(this.bytes, 4));
    words.set(new Uint8Array(data.buffer, data.byteOffset, data.byteLength));
    if (words.length) this.client.device.queue.writeBuffer(this.buffer, 0, words); // Deno crashes on none
    return this;
  }

  destroy() {
    this.buffer.destroy();
  }
}

/** A device, with `kernels` by name. Each of `modules` has a `manifest` and its `code`. */
export class Client {
  #own = new Map(); // the status, log and locks buffers
  #programs = new Map(); // manifests, by their numbers
  #errors = []; // promises of the device's complaints, since the last wait
  #loss; // why the device was lost, once it has been

  constructor(device, modules = []) {
    Object.assign(this, { device, kernels: Object.create(null), print: console.log });
    device.lost.then((info) => (this.#loss = info.message || info.reason));
    for (const module of modules) this.add(module);
  }

  /** Adds one module, such as `kernel.compile("wgsl")` makes, and gives its kernel. */
  add({ manifest, code }) {
    if (manifest.format_version !== 1 || manifest.target !== "wgsl") {
      throw new TypeError("this is not a manifest of WGSL, in format version 1");
    }
    this.#programs.set(manifest.program, manifest);
    const kernel = (this.kernels[manifest.name] ??= new Kernel(this, manifest.name));
    kernel.modules.push({ manifest, code, pipeline: null });
    return kernel;
  }

  /** A tensor with a copy of a typed array. For structs, give their bytes and `type: "struct"`. */
  array(data, { shape, type } = {}) {
    type ??= [...TYPES].find(([, [candidate]]) => data instanceof candidate)?.[0] ?? "u8";
    checkItems(data, type);
    if (type === "struct") {
      if (!shape) throw new TypeError("a tensor of structs needs a shape");
      const buffer = this.#allocate(data.byteLength);
      return new Tensor(this, buffer, type, sizes(shape, "a shape"), data.byteLength).write(data);
    }
    return this.zeros(shape ?? data.byteLength / itemBytes(type), type).write(data);
  }

  zeros(shape, type = "f32") {
    return this.wrap(this.#allocate(product(sizes(shape, "a shape")) * itemBytes(type)), shape, type);
  }

  /** A tensor on a GPUBuffer of your own, whose usage includes STORAGE. */
  wrap(buffer, shape, type = "f32") {
    shape = sizes(shape, "a shape");
    const bytes = product(shape) * itemBytes(type);
    if (buffer.size < Math.max(roundUp(bytes, 4), 4)) {
      throw new RangeError(`a buffer of ${buffer.size} bytes is too small for ${shape} of ${type}`);
    }
    return new Tensor(this, buffer, type, shape, bytes);
  }

  #allocate(bytes) {
    const size = Math.max(roundUp(bytes, PADDING), PADDING);
    const { maxBufferSize, maxStorageBufferBindingSize } = this.device.limits;
    const most = Math.min(maxBufferSize, maxStorageBufferBindingSize);
    if (size > most) throw new RangeError(`${bytes} bytes are over this device's limit of ${most}`);
    return this.watched(() => this.device.createBuffer({ size, usage: STORAGE | COPY_SRC | COPY_DST }));
  }

  /** One of cubepy's own buffers, which all launches share. */
  own(kind, bytes) {
    if (!this.#own.has(kind)) this.#own.set(kind, this.#allocate(bytes));
    return this.#own.get(kind);
  }

  /** Does `work`. WebGPU reports errors later, so the next wait throws them. */
  watched(work) {
    this.device.pushErrorScope("out-of-memory");
    this.device.pushErrorScope("validation");
    try {
      return work();
    } finally {
      const latest = [this.device.popErrorScope(), this.device.popErrorScope()];
      const first = Promise.all([...this.#errors, ...latest]).then((all) => all.find(Boolean));
      this.#errors = [first];
    }
  }

  /** The first bytes of a buffer, as the work so far leaves them. Then it zeroes `cleared` bytes. */
  async download(buffer, bytes, cleared = 0) {
    const size = Math.max(roundUp(bytes, 4), 4);
    const staging = this.device.createBuffer({ size, usage: MAP_READ | COPY_DST });
    try {
      this.watched(() => {
        const encoder = this.device.createCommandEncoder();
        encoder.copyBufferToBuffer(buffer, 0, staging, 0, size);
        if (cleared) encoder.clearBuffer(buffer, 0, cleared);
        this.device.queue.submit([encoder.finish()]);
      });
      await staging.mapAsync(MAP_READ);
      return staging.getMappedRange().slice(0, bytes);
    } catch (error) {
      this.#refuseIfLost();
      throw error;
    } finally {
      staging.destroy();
    }
  }

  /** Waits for the launches so far, shows what they printed, and throws the first fault. */
  async sync() {
    const [status, log] = ["status", "log"].map((kind) => this.#own.get(kind));
    const [report, records, , error] = await Promise.all([
      status && this.download(status, status.size, status.size),
      log && this.download(log, log.size, 8),
      this.device.queue.onSubmittedWorkDone(),
      ...this.#errors.splice(0),
    ]);
    this.#refuseIfLost();
    if (error) throw new Error(`the device refused some work: ${error.message}`);
    if (records) this.#show(new DataView(records));
    if (report) this.#raise(new DataView(report));
  }

  /** A lost device ignores its work, and reports no error. */
  #refuseIfLost() {
    if (this.#loss !== undefined) throw new Error(`the device has been lost, with its tensors: ${this.#loss}`);
  }

  #raise(status) {
    const number = status.getUint32(4, true);
    if (!number) return;
    const manifest = this.#programs.get(status.getUint32(8, true));
    const { kind, message, where, exception } = manifest.status.faults[number - 1];
    const [index, length] = [16, 24].map((at) => status.getBigInt64(at, true));
    const text = kind === "index"
      ? `index ${index} is out of bounds for ${message} with length ${length}`
      : message;
    throw new KernelError(`${text}, in kernel ${manifest.kernel}${where && ` at ${where}`}`, kind, exception);
  }

  #show(log) {
    const word = (n) => log.getUint32(4 * n, true);
    let text = "";
    for (let at = 2; at < 2 + word(1);) {
      const { parts, types } = this.#programs.get(word(at)).prints[word(at + 1)];
      at += 2;
      const values = types.map((type) => {
        const value = printed(log, 4 * at, type);
        at += type.endsWith("64") ? 2 : 1;
        return { value, type };
      });
      text += printedLine(parts, values);
    }
    if (word(0) > word(1)) text += "cubepy: the rest of the output was dropped\n";
    if (text) this.print(text.replace(/\n$/, ""));
  }
}

/** All the modules of one kernel. Arguments go by name, in one object. */
class Kernel {
  constructor(client, name) {
    Object.assign(this, { client, name, modules: [] });
  }

  /** Launches `count` cubes of `dim` units, as `kernel[count, dim](...)` does. */
  launch(count, dim, args) {
    [count, dim] = [triple(count, "count"), triple(dim, "dim")];
    this.#run(args, (manifest) => {
      if (manifest.tiled) throw new TypeError("it is a tile kernel: use tiles()");
      if (String(dim) !== String(manifest.written_dim)) {
        throw new RangeError(`its dim is ${manifest.written_dim}: export it with --cube-dim ${dim}`);
      }
      return count.map((cubes, axis) => cubes * dim[axis]);
    });
  }

  /** Launches exactly `extent` units. */
  forall(extent, args) {
    extent = triple(extent, "the extent");
    this.#run(args, (manifest) => {
      if (manifest.tiled) throw new TypeError("it is a tile kernel: use tiles()");
      if (!manifest.forall) throw new RangeError("export it with --forall");
      return extent;
    });
  }

  /** Launches a tile kernel: `tiles(grid, args)`, or `tiles(args)` if it has partitions. */
  tiles(...given) {
    this.#run(given.at(-1), (manifest, values) => {
      if (!manifest.tiled) throw new TypeError("it is not a tile kernel: use launch() or forall()");
      const grids = manifest.signature.filter(({ kind }) => kind === "partition").map(({ name }) => {
        const tile = manifest.comptime[`${name}.shape`];
        return values.get(name).shape.map((length, axis) => Math.ceil(length / tile[axis]));
      });
      if (!grids.length) return triple(given.length > 1 ? given[0] : undefined, "the grid");
      if (new Set([...grids, ...given.slice(0, -1)].map(String)).size > 1) {
        throw new RangeError("the grids of its partitions disagree");
      }
      return [product(grids[0]), 1, 1];
    });
  }

  /** Runs the best module that suits the launch. `extentFor` gives the units, or throws. */
  #run(args = {}, extentFor) {
    if (!args || typeof args !== "object" || args instanceof Tensor || Symbol.iterator in args) {
      throw new TypeError(`${this.name} takes its arguments by name, in one object, such as { x, n: 3 }`);
    }
    const plans = [];
    let refusal = { stage: -1 };
    for (const module of this.modules.toSorted((a, b) => rank(a.manifest) - rank(b.manifest))) {
      let stage = 0;
      try {
        const values = bind(module.manifest, args, this.modules);
        stage++;
        const extent = extentFor(module.manifest, values);
        stage++;
        plans.push({ module, values, ...planFor(module.manifest, values, extent, this.client) });
      } catch (error) {
        // The module that came nearest, and assumes least, has the reason to act on.
        if (stage > refusal.stage) refusal = { stage, error };
      }
    }
    if (!plans.length) {
      throw new refusal.error.constructor(`cannot launch ${this.name}: ${refusal.error.message}`);
    }
    for (const name of Object.keys(plans[0].module.manifest.comptime)) {
      if (new Set(plans.map(({ module }) => canonical(module.manifest.comptime[name]))).size > 1) {
        throw new TypeError(`${this.name} has exports for several values of \`${name}\`: pass one`);
      }
    }
    if (product(plans.at(-1).extent)) this.client.watched(() => this.#dispatch(plans.at(-1)));
  }

  #dispatch(plan) {
    const { device } = this.client;
    const { module, values } = plan;
    const { bindings } = module.manifest;
    module.pipeline ??= pipelineFor(device, module);
    let scalars;
    const entries = bindings.map(({ binding, kind, name, bytes, fields }) => {
      if (kind === "scalars") {
        const data = packed(fields, plan);
        scalars = device.createBuffer({ size: data.byteLength, usage: STORAGE | COPY_DST });
        device.queue.writeBuffer(scalars, 0, data);
      }
      const buffer = kind === "scalars" ? scalars : bytes ? this.client.own(kind, bytes) : values.get(name).buffer;
      return { binding, resource: { buffer } };
    });
    const encoder = device.createCommandEncoder();
    const pass = encoder.beginComputePass();
    pass.setPipeline(module.pipeline);
    pass.setBindGroup(0, device.createBindGroup({ layout: module.pipeline.getBindGroupLayout(0), entries }));
    pass.dispatchWorkgroups(...plan.dispatch);
    pass.end();
    device.queue.submit([encoder.finish()]);
    scalars?.destroy();
  }
}

/** Checked modules are preferred, then rewritten ones, then those with subgroups. */
function rank({ checked, assumes, features, forall }) {
  return 8 * checked + 4 * Boolean(assumes.alignment) + 2 * (features.length > 0) + !forall;
}

function pipelineFor(device, { manifest, code }) {
  const entries = manifest.bindings.map(({ binding, access }) => ({
    binding,
    visibility: COMPUTE,
    buffer: { type: access === "read" ? "read-only-storage" : "storage" },
  }));
  return device.createComputePipeline({
    label: manifest.name,
    layout: device.createPipelineLayout({ bindGroupLayouts: [device.createBindGroupLayout({ entries })] }),
    compute: { module: device.createShaderModule({ code }), entryPoint: manifest.entry_point },
  });
}

/** Each tensor and number, by the manifest's name for it. It throws if the module takes others. */
function bind(manifest, args, modules) {
  const values = new Map();
  const unknown = Object.keys(args).find((key) => !manifest.signature.some(({ name }) => name === key));
  if (unknown !== undefined) throw new TypeError(`it has no parameter \`${unknown}\``);

  function take(entry, value) {
    const { name, kind, fields } = entry;
    if (kind === "partition") {
      const [tensor, tile] = Array.isArray(value) ? value : [value];
      for (const field of fields) take(field, isTensor(field) ? tensor : tile);
    } else if (fields) {
      if ((Array.isArray(value) || ArrayBuffer.isView(value)) && value.length !== fields.length) {
        throw new TypeError(`\`${name}\` has ${fields.length} parts, not ${value.length}`);
      }
      for (const field of fields) take(field, value?.[field.name.slice(name.length).replace(/[.[\]]/g, "")]);
    } else if (kind === "comptime") {
      if (value === undefined) value = entry.default;
      if (value instanceof Tensor) throw new TypeError(`it was exported without \`${name}\``);
      if (value !== undefined && canonical(value) !== canonical(manifest.comptime[name])) {
        const known = new Set(modules.map((module) => canonical(module.manifest.comptime[name])));
        throw new RangeError(`it was not exported for ${name}=${canonical(value)}, but for ${[...known].join(", ")}`);
      }
    } else {
      values.set(name, kind === "scalar" ? asNumber(entry, value) : asTensor(entry, value));
    }
  }

  for (const entry of manifest.signature) {
    take(entry, Object.hasOwn(args, entry.name) ? args[entry.name] : undefined);
  }
  return values;
}

function canonical(value) {
  const isRecord = (x) => x && typeof x === "object" && !Array.isArray(x);
  const inOrder = (x) => Object.fromEntries(Object.entries(x).sort(([a], [b]) => (a < b ? -1 : 1)));
  const isWhole = (x) => typeof x === "bigint" || Number.isInteger(x);
  const exactly = (x) => (Number.isSafeInteger(Number(x)) ? Number(x) : `${BigInt(x)}n`);
  return JSON.stringify(value, (_, x) => (isRecord(x) ? inOrder(x) : isWhole(x) ? exactly(x) : x));
}

/** A default that JSON cannot hold, from Python's text for it: `-inf`, `nan` or `(1+2j)`. */
function parsed(text) {
  const parts = text.match(/-?(inf|nan|[\d.]+(e[+-]\d+)?)/g).map((part) => Number(part.replace("inf", "Infinity")));
  return text.includes("j") ? [0, ...parts].slice(-2) : parts[0];
}

function asNumber({ name, type, default: usual }, value) {
  if (value == null && /^[iu]/.test(type) && typeof usual === "number" && !Number.isSafeInteger(usual)) {
    throw new RangeError(`the default of \`${name}\` was rounded when its manifest was parsed: pass a BigInt`);
  }
  value ??= typeof usual === "string" ? parsed(usual) : usual;
  if (type.startsWith("c")) {
    const parts = Array.isArray(value) ? value : [value, 0];
    return parts.map((part) => asNumber({ name, type: "f64" }, part));
  }
  if (!["number", "bigint", "boolean"].includes(typeof value)) {
    throw new TypeError(`\`${name}\` must be a number, not ${value?.constructor?.name ?? value}`);
  }
  if (type === "bool") return Number(Boolean(value));
  if (type.includes("f")) return Number(value);
  const bits = Number(type.slice(1));
  const whole = typeof value === "number" && !Number.isInteger(value) ? null : BigInt(value);
  if (whole === null || whole !== (type[0] === "i" ? BigInt.asIntN : BigInt.asUintN)(bits, whole)) {
    throw new RangeError(`\`${name}\` is an ${type}, which cannot hold ${value}`);
  }
  return whole;
}

function asTensor({ name, kind, type, ndim, vector, columns }, tensor) {
  if (!(tensor instanceof Tensor)) {
    throw new TypeError(`\`${name}\` must be a tensor: make one with array(), zeros() or wrap()`);
  }
  const fits = type.bytes ? tensor.type === "struct" && tensor.bytes === tensor.size * type.bytes : tensor.type === type;
  if (!fits) {
    const wanted = type.bytes ? `structs of ${type.bytes} bytes` : type;
    throw new TypeError(`\`${name}\` was exported for ${wanted}, not this ${tensor.type}`);
  }
  if (kind === "tensor" && tensor.shape.length !== ndim) {
    throw new TypeError(`\`${name}\` was exported with ${ndim} axes, not ${tensor.shape.length}`);
  }
  const item = columns ? [vector / columns, columns] : [vector];
  const isMisshapen = `${tensor.shape.slice(-item.length)}` !== `${item}`;
  if (vector && (kind === "array" ? tensor.size % vector : isMisshapen)) {
    throw new RangeError(`\`${name}\` holds vectors of ${vector}, unlike the shape ${tensor.shape}`);
  }
  return tensor;
}

/** How many cubes to start. It throws if the device or the launch is not what the module assumes. */
function planFor(manifest, values, extent, client) {
  const { assumes, written_dim: dim, units_per_cube: covers } = manifest;
  checkDevice(manifest, client.device);
  checkTensors(manifest, values, client);
  const count = extent.map((units, axis) => Math.ceil(units / dim[axis]));
  if (product(count) * product(dim) > assumes.max_units) {
    throw new RangeError(`the launch is over its limit of ${assumes.max_units} units`);
  }
  if (count.slice(assumes.count_axes).some((cubes) => cubes > 1)) {
    throw new RangeError(`its count has at most ${assumes.count_axes} axes`);
  }
  let cubes = count;
  if (manifest.count !== "as written") {
    cubes = (manifest.flat ? [product(extent), 1, 1] : extent).map((n, axis) => Math.ceil(n / covers[axis]));
    cubes[0] = Math.min(cubes[0], manifest.cube_limit || Infinity);
  }
  const most = client.device.limits.maxComputeWorkgroupsPerDimension;
  let dispatch = cubes;
  if (manifest.folded) {
    const rows = Math.ceil(product(cubes) / most);
    dispatch = [Math.ceil(product(cubes) / rows), rows, 1];
  }
  if (dispatch.some((size) => size > most)) {
    throw new RangeError(`${cubes} cubes are over the limit of ${most}: export it with --forall`);
  }
  return { extent, count, cubes, dispatch };
}

function checkDevice({ features, bindings, shared_bytes, cube_dim }, { features: has, limits }) {
  const lacking = features.find((feature) => !has.has(feature));
  if (lacking) throw new RangeError(`it needs ${lacking}, which the device lacks`);
  const needs = {
    maxStorageBuffersPerShaderStage: bindings.length,
    maxComputeWorkgroupStorageSize: shared_bytes,
    maxComputeInvocationsPerWorkgroup: product(cube_dim),
    maxComputeWorkgroupSizeX: cube_dim[0],
    maxComputeWorkgroupSizeY: cube_dim[1],
  };
  for (const [limit, needed] of Object.entries(needs)) {
    if (needed > limits[limit]) {
      throw new RangeError(`it needs a ${limit} of ${needed}, and the device's is ${limits[limit]}`);
    }
  }
}

function checkTensors({ assumes, bindings, signature }, values, client) {
  const leaves = (entries) => entries.flatMap((entry) => (entry.fields ? leaves(entry.fields) : [entry]));
  const bound = bindings.filter(isTensor);
  for (const { name, kind, transposed } of leaves(signature).filter(isTensor)) {
    const { buffer, shape, size, bytes, client: owner } = values.get(name);
    const rowBytes = kind === "tensor" && shape.length > 1 ? (bytes / size) * shape.at(-1) : 0;
    const writes = bound.some((other) => other.name === name && other.access !== "read");
    const why = [
      owner.device !== client.device && "is on another device",
      writes && bound.some((other) => other.name !== name && values.get(other.name).buffer === buffer) &&
        "is written, so WebGPU allows no other argument in its buffer",
      transposed && "must be transposed",
      size > assumes.max_items && `is over its limit of ${assumes.max_items} items`,
      buffer.size < Math.max(roundUp(bytes, assumes.size_multiple), assumes.size_multiple) &&
        `needs a buffer whose size is rounded up to ${assumes.size_multiple} bytes`,
      rowBytes % (assumes.alignment ?? 1) && `needs rows of a multiple of ${assumes.alignment} bytes`,
    ].find(Boolean);
    if (why) throw new RangeError(`\`${name}\` ${why}`);
  }
}

/** The buffer of scalars: the arguments' own, their sizes, and those of the launch. */
function packed(fields, plan) {
  const data = new DataView(new ArrayBuffer(roundUp(fields.at(-1).offset + 8, PADDING)));
  for (const { kind, name, axis, type, offset } of fields) {
    const value = plan.values.get(name);
    const number = {
      scalar: () => value,
      real: () => value[0],
      imag: () => value[1],
      length: () => value.size,
      shape: () => value.shape[axis],
      stride: () => product(value.shape.slice(axis + 1)),
    }[kind]?.() ?? plan[kind][axis];
    if (type in WRITERS) data[WRITERS[type]](offset, Number(number), true);
    else data.setBigUint64(offset, BigInt.asUintN(64, BigInt(number)), true);
  }
  return data.buffer;
}

/** Bytes are copied as they are, so numbers of another type would silently become other numbers. */
function checkItems(data, type) {
  if (!ArrayBuffer.isView(data)) {
    throw new TypeError(`the items must be a typed array, not ${data?.constructor?.name ?? data}`);
  }
  if (data instanceof DataView || !TYPES.has(type)) return;
  const [Kind] = TYPES.get(type);
  const Other = { f16: Uint16Array, u8: Uint8ClampedArray }[type] ?? Kind;
  if (!(data instanceof Kind || data instanceof Other)) {
    throw new TypeError(
      `a tensor of ${type} takes a ${Kind.name}, or its bytes in a DataView, not this ${data.constructor.name}`,
    );
  }
}

function itemBytes(type) {
  if (!TYPES.has(type)) throw new TypeError(`unknown type ${type}: choose from ${[...TYPES.keys()].join(", ")}`);
  const [Kind, parts] = TYPES.get(type);
  return Kind.BYTES_PER_ELEMENT * parts;
}

function sizes(given, what) {
  const found = Array.isArray(given) ? [...given] : [given];
  if (!found.every((size) => Number.isSafeInteger(size) && size >= 0)) {
    throw new RangeError(`${what} must be whole numbers of 0 or more, not ${given}`);
  }
  return found;
}

function triple(given, what) {
  const found = sizes(given, what);
  if (!found.length || found.length > 3) throw new RangeError(`${what} has one to three axes`);
  return [...found, 1, 1].slice(0, 3);
}

/** A number in the log of `print`. */
function printed(log, at, type) {
  const bits = log.getUint32(at, true);
  if (type === "bool") return bits ? "True" : "False";
  if (type === "f32") return log.getFloat32(at, true);
  if (type === "f64") return log.getFloat64(at, true);
  if (type in FLOATS) return smallFloat(bits, ...FLOATS[type]);
  const whole = type.endsWith("64") ? log.getBigUint64(at, true) : BigInt(bits);
  return type[0] === "i" ? BigInt.asIntN(Number(type.slice(1)), whole) : whole;
}

function smallFloat(bits, exponentBits, fractionBits) {
  const top = 2 ** exponentBits - 1, scale = 2 ** fractionBits;
  const field = (bits >> fractionBits) & top, fraction = bits % scale;
  const sign = bits >> (exponentBits + fractionBits) ? -1 : 1;
  // With four bits of exponent there is no infinity, and only one NaN.
  if (field === top && (exponentBits > 4 || fraction === scale - 1)) return fraction ? NaN : sign * Infinity;
  return sign * (fraction / scale + (field > 0)) * 2 ** (Math.max(field, 1) - (top >> 1));
}

/** One `print`. An array is the length of each axis, then the items to show, then any padding. */
function printedLine(parts, values) {
  let text = "", shape = [], items = [], real = "";
  for (const part of [...parts, ""]) {
    const kind = part.conversion;
    if (shape.length && kind !== "item" && (kind === "axis" ? items.length : kind !== "real")) {
      text += shownArray(shape, items);
      [shape, items] = [[], []];
    }
    if (typeof part === "string") text += part;
    else if (kind === "axis") shape.push(Number(values.shift().value));
    else if (kind === "real") real = shown(values.shift(), part);
    else {
      const number = real + shown(values.shift(), part);
      if (kind === "item") items.push(number);
      else text += number;
      real = "";
    }
  }
  return text;
}

/** Past 64 items, the log holds only the ends of each axis. */
function shownArray(shape, items) {
  const isWhole = shape.reduce((a, b) => a * b) <= 64;
  const edge = isWhole ? Infinity : [3, 2, 1].find((n) => (2 * n) ** shape.length <= 64);
  const along = (axis) => {
    if (axis === shape.length) return items.shift();
    const row = Array.from({ length: Math.min(shape[axis], 2 * edge) }, () => along(axis + 1));
    if (shape[axis] > 2 * edge) row.splice(edge, 0, "...");
    return `[${row.join(" ")}]`;
  };
  return shape.includes(0) ? "[]" : along(0);
}

/** Of Python's formats, only a precision such as `.3f` is applied. */
function shown({ value, type }, { spec, conversion }) {
  const places = /\.(\d\d?)f$/.exec(spec);
  const text = places && Number.isFinite(Number(value))
    ? Number(value).toFixed(Number(places[1]))
    : type in FLOATS ? floatText(value, ...FLOATS[type]) : String(value);
  return conversion === "real" ? `${text} + 1j * ` : text;
}

/** As Python spells a float, with the fewest digits that tell it from its neighbours in its type. */
function floatText(value, exponentBits, fractionBits) {
  if (value < 0 || Object.is(value, -0)) return `-${floatText(-value, exponentBits, fractionBits)}`;
  if (!Number.isFinite(value)) return value > 0 ? "inf" : "nan";
  const power = 2 ** Math.max(Math.floor(Math.log2(value)), 2 - 2 ** (exponentBits - 1));
  const above = power / 2 ** (fractionBits + 1), below = value === power ? above / 2 : above;
  const short = Array.from({ length: 17 }, (_, n) => Number(value.toPrecision(n + 1)))
    .find((x) => x === value || (x - value < above && value - x < below));
  if (short && (short < 1e-4 || short >= 1e16)) return short.toExponential().replace(/(?<=e[+-])\d$/, "0$&");
  return Number.isInteger(short) ? `${short}.0` : String(short);
}
