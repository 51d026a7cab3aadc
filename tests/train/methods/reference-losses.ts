import { chunk } from "../../../src/core/collections.js";
import { range, sum } from "../../../src/core/math.js";

// Reference implementations of the baseline losses, without libtorch. Feature features are nested arrays, [B][C][T][H][W].

export const mean = (values) => sum(values.flat(9)) / values.flat(9).length;
export const toNestedArray = (tensor) =>
  tensor.shape.slice(1).reduceRight((rows, size) => chunk(rows, size), tensor.numbers());
const mapNested = (values, transform) =>
  Array.isArray(values) ? values.map((x) => mapNested(x, transform)) : transform(values);
export const relu = (features) => mapNested(features, (x) => Math.max(x, 0));

export function computeSquaredErrors(a, b) {
  const targets = b.flat(9);
  return a.flat(9).map((x, index) => (x - targets[index]) ** 2);
}

/** Convolves each frame, with zero padding. */
export function convolve(features, weight, bias) {
  const [outputChannelCount, inputChannelCount] = weight.shape;
  const kernelSize = weight.shape.at(-1);
  const kernel = weight.numbers();
  const biases = bias?.numbers();
  const taps = range(inputChannelCount * kernelSize * kernelSize).map((i) => [
    Math.floor(i / kernelSize ** 2),
    Math.floor(i / kernelSize) % kernelSize,
    i % kernelSize,
  ]);
  const computeOutput = (sample, out, t, y, x) =>
    sum(
      taps.map(
        ([c, dy, dx], i) =>
          kernel[out * taps.length + i] * (sample[c][t][y + dy - (kernelSize >> 1)]?.[x + dx - (kernelSize >> 1)] ?? 0),
      ),
    );
  return features.map((sample) =>
    range(outputChannelCount).map((out) =>
      sample[0].map((frame, t) =>
        frame.map((row, y) => row.map((_, x) => computeOutput(sample, out, t, y, x) + (biases?.[out] ?? 0))),
      ),
    ),
  );
}

/** Applies a newly initialized batch norm in training mode. */
export function batchNorm(features) {
  const channels = features[0].map((_, c) => features.map((sample) => sample[c]));
  const means = channels.map(mean);
  const deviations = channels.map((values, c) => Math.sqrt(mean(mapNested(values, (x) => (x - means[c]) ** 2)) + 1e-5));
  return features.map((sample) => sample.map((values, c) => mapNested(values, (x) => (x - means[c]) / deviations[c])));
}

export function softmax(scores, temperature = 1) {
  const powers = scores.map((score) => Math.exp(score / temperature));
  return powers.map((power) => power / sum(powers));
}

export function computeKdLoss(student, teacher, temperature) {
  const divergences = student.map((scores, b) => {
    const [p, q] = [softmax(teacher[b], temperature), softmax(scores, temperature)];
    return sum(p.map((probability, c) => probability * Math.log(probability / q[c])));
  });
  return temperature ** 2 * mean(divergences);
}

export const crossEntropy = (logits, labels) => mean(logits.map((scores, b) => -Math.log(softmax(scores)[labels[b]])));

export function computeAttentionMaps(features) {
  return features.map((sample) => {
    const channels = sample.map((channel) => channel.flat(9));
    const energy = channels[0].map((_, position) => mean(channels.map((values) => values[position] ** 2)));
    return energy.map((value) => value / Math.hypot(...energy));
  });
}

/** Applies a 1×1 classifier, and averages its logits over all positions. */
export const classify = (features, weight, bias) => convolve(features, weight, bias).map((sample) => sample.map(mean));
