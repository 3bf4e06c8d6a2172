"use strict";

/** A layer from layers.py with its sprite's gray `levels`, and the index of each slice's first pixel. */
async function decodeLayer(layer) {
  const image = new Image();
  await new Promise((onload, onerror) => Object.assign(image, { onload, onerror, src: layer.url }));
  const { width, height } = image;
  const context = new OffscreenCanvas(width, height).getContext("2d", { willReadFrequently: true });
  context.drawImage(image, 0, 0);
  const { data } = context.getImageData(0, 0, width, height);
  const levels = new Uint8Array(width * height);
  for (let pixel = 0; pixel < levels.length; pixel++) levels[pixel] = data[4 * pixel];
  const { shape, columnCount } = layer;
  const getOffset = (_, slice) => Math.floor(slice / columnCount) * shape[1] * width + (slice % columnCount) * shape[2];
  return { ...layer, levels, width, offsets: Int32Array.from({ length: shape[0] }, getOffset) };
}

/** A decoded layer's levels, interpolated linearly. `points` has one array of coordinates per axis. */
function sampleLayer({ levels, width, offsets, shape, matrix, zero }, [zs, ys, xs]) {
  const [[kz, ky, kx, k0], [jz, jy, jx, j0], [iz, iy, ix, i0]] = matrix;
  const [kMax, jMax, iMax] = shape.map((size) => size - 1);
  const interpolateSlice = (pixel, dj, di) => {
    const upper = levels[pixel] + di * (levels[pixel + 1] - levels[pixel]);
    const lower = levels[pixel + width] + di * (levels[pixel + width + 1] - levels[pixel + width]);
    return upper + dj * (lower - upper);
  };
  const samples = new Float32Array(zs.length).fill(zero);
  for (let index = 0; index < samples.length; index++) {
    const k = kz * zs[index] + ky * ys[index] + kx * xs[index] + k0;
    const j = jz * zs[index] + jy * ys[index] + jx * xs[index] + j0;
    const i = iz * zs[index] + iy * ys[index] + ix * xs[index] + i0;
    if (k < 0 || j < 0 || i < 0 || k >= kMax || j >= jMax || i >= iMax) continue;
    const slice = k | 0, row = j | 0, column = i | 0;
    const first = interpolateSlice(offsets[slice] + row * width + column, j - row, i - column);
    const second = interpolateSlice(offsets[slice + 1] + row * width + column, j - row, i - column);
    samples[index] = first + (k - slice) * (second - first);
  }
  return samples;
}
