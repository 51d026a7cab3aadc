/** Creates an image in which every byte is `intensity`. */
export const createSolidImage = (width, height, intensity, channels = 3) => ({
  width,
  height,
  channels,
  data: new Uint8Array(width * height * channels).fill(intensity),
});

export function getPixelColor({ width, channels, data }, x, y) {
  const start = (y * width + x) * channels;
  return [...data.subarray(start, start + channels)];
}
