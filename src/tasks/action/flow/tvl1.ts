// TV-L1 optical flow (Zach, Pock and Bischof, 2007): the u that minimizes ∫ λ·|I₁(x + u) − I₀(x)| + |∇u|.
// Variables follow the paper: i0 and i1 are the two images, u is the flow, and p is the dual variable.

import {
  addcmulOut,
  addOut,
  arange,
  concat,
  expectSameShape,
  full,
  maximum,
  minimum,
  mulOut,
  subOut,
  zerosLike,
} from "../../../torch/functional.js";
import { gridSample, interpolate } from "../../../torch/nn-functional.js";
import { scope } from "../../../torch/scope.js";
import type { Tensor } from "../../../torch/tensor.js";

/** The time step τ of the dual update. */
const TAU = 0.25;
/** The weight λ of the data term. */
const LAMBDA = 0.15;
/** The coupling θ between the data term and the smoothness term. */
const THETA = 0.3;
const PYRAMID_LEVEL_COUNT = 5;
/** The size of each pyramid level relative to the next finer one. */
const PYRAMID_SCALE = 0.8;
const MIN_PYRAMID_SIZE = 16;
const WARPS_PER_LEVEL = 5;
/** The count is fixed, because a convergence test would make one pair's flow depend on the rest of its batch. */
const ITERATIONS_PER_WARP = 20;
/** Added to |∇I₁|², which is zero in uniform regions. */
const EPSILON = 1e-7;

// A field is [C, H, W, B]. With the batch axis innermost, a view shifted by one pixel still has long contiguous runs,
// which vectorize well.
const Y_AXIS = 1;
const X_AXIS = 2;
/** The spatial axes, in the order of the flow components. */
const SPATIAL_AXES = [X_AXIS, Y_AXIS];

/** [B, C, H, W] → [C, H, W, B]. */
const toField = (images: Tensor): Tensor => images.moveAxis(0, 3).contiguous();
/** [C, H, W, B] → [B, C, H, W]. */
const toImages = (field: Tensor): Tensor => field.moveAxis(3, 0).contiguous();

/**
 * Computes the displacement (x, y) in pixels of each pixel from `before` to `after`, which hold intensities of 0 to 255.
 * [B, H, W] → [B, 2, H, W].
 */
export function opticalFlow(before: Tensor, after: Tensor): Tensor {
  expectSameShape({ before, after });
  return scope(() => {
    const i0 = toField(before.unsqueeze(1));
    const i1 = toField(after.unsqueeze(1));
    return toImages(solveCoarseToFine(i0, i1, PYRAMID_LEVEL_COUNT));
  });
}

function solveCoarseToFine(i0: Tensor, i1: Tensor, levelCount: number): Tensor {
  return scope(() => {
    const u = computeInitialFlow(i0, i1, levelCount);
    const i1WithGradient = concat([i1, computeCentralGradient(i1)]);
    const applySmoothing = createSmoothingStep(u);
    for (let warp = 0; warp < WARPS_PER_LEVEL; warp++) {
      scope(() => {
        const applyThresholding = createThresholdingStep(u, i0, warpField(i1WithGradient, u));
        u.copy_(applyMedianFilter(u));
        for (let iteration = 0; iteration < ITERATIONS_PER_WARP; iteration++) {
          applyThresholding();
          applySmoothing();
        }
      });
    }
    return u;
  });
}

/** Returns the upsampled flow of the next coarser pyramid level, or zeros at the coarsest level. */
function computeInitialFlow(i0: Tensor, i1: Tensor, levelCount: number): Tensor {
  const [, height, width, batchSize] = i0.shape;
  const coarseSize = [height, width].map((size) => Math.round(size * PYRAMID_SCALE));
  if (levelCount === 1 || Math.min(...coarseSize) < MIN_PYRAMID_SIZE) {
    return full([2, height, width, batchSize], 0, { device: i0.device });
  }
  const coarseFlow = solveCoarseToFine(resizeField(i0, coarseSize), resizeField(i1, coarseSize), levelCount - 1);
  return resizeField(coarseFlow, [height, width]).div(PYRAMID_SCALE);
}

// Both steps update u in place. Each creates its views and buffers once, so that an iteration allocates nothing.

/**
 * Returns the step u ← u + clamp(−ρ(u) / |∇I₁|², ±λθ)·∇I₁, which covers the paper's three thresholding cases.
 * ρ(u) = I₁ + ∇I₁·(u − u₀) − I₀, where u₀ is u at the start of this warp, and `warped` holds I₁ and ∇I₁ at x + u₀.
 */
function createThresholdingStep(u: Tensor, i0: Tensor, warped: Tensor): () => void {
  const i1 = warped.slice(0, 0, 1);
  const gradient = warped.slice(0, 1);
  const divisor = computeDotProduct(gradient, gradient).add(EPSILON).neg();
  // −ρ(u) / |∇I₁|² = offset + coefficient·u
  const offset = i1.sub(i0).sub(computeDotProduct(gradient, u)).div(divisor);
  const [coefficientX, coefficientY] = gradient.div(divisor).split(1);
  const [uX, uY] = u.split(1);
  const stepSize = zerosLike(offset);
  return () => {
    addcmulOut(stepSize, offset, coefficientX, uX);
    stepSize.addcmul_(coefficientY, uY);
    stepSize.clamp_(-LAMBDA * THETA, LAMBDA * THETA);
    u.addcmul_(stepSize, gradient);
  };
}

/**
 * Returns the step u ← u + θ·div p, then p ← (p + τ/θ·∇u) / (1 + τ/θ·|∇u|), for both components of u.
 * p is initialized to zero.
 */
function createSmoothingStep(u: Tensor): () => void {
  // ∇ uses forward differences and div uses backward differences, so ∇u and p stay zero in the last row and column.
  const axisViews = SPATIAL_AXES.map((axis) => {
    const p = zerosLike(u);
    const du = zerosLike(u);
    return {
      p,
      du,
      currentU: u.slice(axis, 0, -1),
      nextU: u.slice(axis, 1),
      interiorP: p.slice(axis, 0, -1),
      interiorDu: du.slice(axis, 0, -1),
    };
  });
  const [x, y] = axisViews;
  const divisor = zerosLike(u);
  const one = full([], 1, { device: u.device });
  return () => {
    for (const { p, interiorP, nextU } of axisViews) {
      u.add_(p, THETA);
      nextU.sub_(interiorP, THETA);
    }
    for (const { currentU, nextU, interiorDu } of axisViews) subOut(interiorDu, nextU, currentU);
    mulOut(divisor, x.du, x.du);
    divisor.addcmul_(y.du, y.du);
    divisor.sqrt_();
    addOut(divisor, one, divisor, TAU / THETA);
    for (const { p, du } of axisViews) {
      p.add_(du, TAU / THETA);
      p.div_(divisor);
    }
  };
}

/** Returns the per-pixel dot product of two vector fields. [2, H, W, B] → [1, H, W, B]. */
function computeDotProduct(a: Tensor, b: Tensor): Tensor {
  const [x, y] = a.mul(b).split(1);
  return x.add(y);
}

/** Returns views of `field` shifted by −radius … radius pixels along `axis`, with replicate padding. */
function createShiftedViews(field: Tensor, axis: number, radius: number): Tensor[] {
  const leadingPadding = Array(radius).fill(field.slice(axis, 0, 1));
  const trailingPadding = Array(radius).fill(field.slice(axis, -1));
  const padded = concat([...leadingPadding, field, ...trailingPadding], axis);
  return Array.from({ length: 2 * radius + 1 }, (_, start) => padded.slice(axis, start, start + field.shape[axis]));
}

/** Computes the spatial gradient by central differences. [1, H, W, B] → [2, H, W, B]. */
function computeCentralGradient(field: Tensor): Tensor {
  const differences = SPATIAL_AXES.map((axis) => {
    const [previous, , next] = createShiftedViews(field, axis, 1);
    return next.sub(previous);
  });
  return concat(differences).mul(0.5);
}

function computeMedianOfFive([a, b, c, d, e]: Tensor[]): Tensor {
  // The minimum and the maximum of any four values cannot be the median, which leaves f, g and e.
  const f = maximum(minimum(a, b), minimum(c, d));
  const g = minimum(maximum(a, b), maximum(c, d));
  return maximum(minimum(f, g), minimum(maximum(f, g), e));
}

/** Applies a separable 5×5 median filter, which approximates the full filter at a fraction of its cost. */
function applyMedianFilter(field: Tensor): Tensor {
  return SPATIAL_AXES.reduce((filtered, axis) => computeMedianOfFive(createShiftedViews(filtered, axis, 2)), field);
}

/** Resizes `field` bilinearly to `size`, which is [height, width]. */
function resizeField(field: Tensor, size: readonly number[]): Tensor {
  return toField(interpolate(toImages(field), size, { mode: "bilinear" }));
}

/** Samples `field` at x + flow(x). */
function warpField(field: Tensor, flow: Tensor): Tensor {
  const coordinates = SPATIAL_AXES.map((axis, component) => {
    const size = field.shape[axis];
    const pixelCenters = arange(size, { device: field.device })
      .add(0.5)
      .reshape(size, ...Array(3 - axis).fill(1));
    return flow
      .slice(0, component, component + 1)
      .add(pixelCenters)
      .mul(2 / size)
      .sub(1);
  });
  const grid = concat(coordinates).permute(3, 1, 2, 0).contiguous();
  return toField(gridSample(toImages(field), grid, { mode: "bicubic", paddingMode: "border", alignCorners: false }));
}
