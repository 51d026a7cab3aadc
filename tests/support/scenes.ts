// Draws RGB test images for the detectors, segmenters and pose models of onnx-networks.ts.
import { Random } from "../../src/core/random.js";

export function createBlankImage(width, height, intensity = 0) {
  return { width, height, channels: 3, data: new Uint8Array(width * height * 3).fill(intensity) };
}

export function fillRectangle(image, { x, y, width, height }, color) {
  const left = Math.round(x);
  const top = Math.round(y);
  for (let row = Math.max(0, top); row < Math.min(image.height, top + height); row++) {
    for (let column = Math.max(0, left); column < Math.min(image.width, left + width); column++) {
      image.data.set(color, 3 * (row * image.width + column));
    }
  }
  return image;
}

/** Creates a 160×96 background of gray tiles, shifted by a camera pan of `panPixels`. */
export function createTiledBackground(panPixels = 0) {
  const image = createBlankImage(160, 96);
  const random = new Random(1);
  for (let x = 0; x < 400; x += 8) {
    for (let y = 0; y < 96; y += 8) {
      fillRectangle(image, { x: x - panPixels, y, width: 8, height: 8 }, Array(3).fill(130 + random.integer(90)));
    }
  }
  return image;
}

/** Draws a red person with their feet at row 90. `waistGap` rows are left undrawn, which splits the body in two. */
export function drawWalkingPerson(image, x, frameIndex, { height = 60, waistGap = 0 } = {}) {
  const red = [120, 10, 10];
  const top = 90 - height;
  const legOffset = 6 * Math.sin(frameIndex / 2);
  fillRectangle(image, { x: x - 5, y: top, width: 10, height: height / 2 - waistGap }, red);
  fillRectangle(image, { x: x - 8, y: top + height / 2, width: 16, height: 4 }, red);
  for (const side of [-1, 1]) {
    fillRectangle(image, { x: x - 2 + side * legOffset, y: top + height / 2, width: 4, height: height / 2 }, red);
  }
  return image;
}

/** Creates one biceps curl for `writeArmModel`, in 40 frames. The elbow's angle goes from 170° to 40° and back. */
export function createCurlFrames({ upperArmLength = 40, forearmLength = 36 } = {}) {
  return Array.from({ length: 40 }, (_, frameIndex) => {
    const radians = ((105 + 65 * Math.cos((Math.PI * frameIndex) / 20)) * Math.PI) / 180;
    const elbowY = 20 + upperArmLength;
    const wrist = [70 + forearmLength * Math.sin(radians), elbowY - forearmLength * Math.cos(radians)];
    const image = createBlankImage(160, 120);
    for (const [joint, [x, y]] of [[70, 20], [70, elbowY], wrist].entries()) {
      fillRectangle(image, { x: x - 3, y: y - 3, width: 7, height: 7 }, [0, 0, 0].with(joint, 255));
    }
    return image;
  });
}

/** Returns the shoulder, elbow and wrist of the person at `centerX` in `createArmScene`. They form a right angle. */
export const getArmJoints = (centerX) => [
  [centerX - 20, 40],
  [centerX - 20, 140],
  [centerX + 20, 140],
];

/** Creates a 320×192 image with joints for `writeArmModel`, and a marker for `writeYoloxModel`, at each of `centerXs`. */
export function createArmScene(centerXs, markerColor = [170, 170, 0]) {
  const image = createBlankImage(320, 192);
  for (const centerX of centerXs) {
    fillRectangle(image, { x: centerX - 9, y: 87, width: 18, height: 18 }, markerColor);
    for (const [joint, [x, y]] of getArmJoints(centerX).entries()) {
      fillRectangle(image, { x: x - 4, y: y - 4, width: 9, height: 9 }, [0, 0, 0].with(joint, 255));
    }
  }
  return image;
}
