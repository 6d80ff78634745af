// Runs one WGSL module on the bytes given, and gives back those of its writable buffers.
import { requestDevice } from "/cubepy/cubepy.mjs";

const device = await requestDevice();
const pipelines = new Map();

export default async function ({ code, buffers, count }) {
  device.pushErrorScope("validation");
  if (!pipelines.has(code)) {
    const module = device.createShaderModule({ code });
    pipelines.set(code, device.createComputePipeline({ layout: "auto", compute: { module } }));
  }
  const { STORAGE, COPY_SRC, COPY_DST, MAP_READ } = GPUBufferUsage;
  const bound = buffers.map(({ bytes }) => {
    const data = Uint8Array.fromBase64(bytes);
    const buffer = device.createBuffer({ size: data.length, usage: STORAGE | COPY_SRC | COPY_DST });
    device.queue.writeBuffer(buffer, 0, data);
    return buffer;
  });
  const pipeline = pipelines.get(code);
  const entries = bound.map((buffer, binding) => ({ binding, resource: { buffer } }));
  const encoder = device.createCommandEncoder();
  const pass = encoder.beginComputePass();
  pass.setPipeline(pipeline);
  if (entries.length) pass.setBindGroup(0, device.createBindGroup({ layout: pipeline.getBindGroupLayout(0), entries }));
  pass.dispatchWorkgroups(...count);
  pass.end();
  const copies = bound.filter((_, n) => buffers[n].writable).map((buffer) => {
    const copy = device.createBuffer({ size: buffer.size, usage: MAP_READ | COPY_DST });
    encoder.copyBufferToBuffer(buffer, 0, copy, 0, buffer.size);
    return copy;
  });
  device.queue.submit([encoder.finish()]);
  const error = await device.popErrorScope();
  if (error) throw new Error(error.message);
  await Promise.all(copies.map((copy) => copy.mapAsync(GPUMapMode.READ)));
  const results = copies.map((copy) => new Uint8Array(copy.getMappedRange()).toBase64());
  for (const buffer of [...bound, ...copies]) buffer.destroy();
  return results;
}
