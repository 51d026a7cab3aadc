"""Compare lissom's TV-L1 flow with OpenCV's on the frames of a video. Prints one JSON line.

    pip install opencv-contrib-python-headless
    python bench/flow_oracle.py VIDEO [--side 240] [--pairs 30]

Both get the same gray frames, and OpenCV keeps its defaults. Results are in pixels. The error is the distance between
the two flows at a pixel; "moving" pixels are those that OpenCV moves by more than half a pixel.
"""

import argparse
import json
import subprocess
import tempfile
from itertools import pairwise
from pathlib import Path

import cv2
import numpy as np

ROOT = Path(__file__).resolve().parent.parent


def read_gray_frames(video: str, side: int, count: int) -> np.ndarray:
    capture, frames = cv2.VideoCapture(video), []
    while len(frames) < count and (frame := capture.read()[1]) is not None:
        scale = side / min(frame.shape[:2])
        gray = cv2.cvtColor(frame, cv2.COLOR_BGR2GRAY)
        frames.append(cv2.resize(gray, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA))
    if len(frames) < 2:
        raise SystemExit(f"{video}: fewer than two frames decode")
    return np.stack(frames)


def compute_opencv_flow(frames: np.ndarray) -> np.ndarray:
    solver = cv2.optflow.DualTVL1OpticalFlow_create()
    return np.stack([solver.calc(before, after, None) for before, after in pairwise(frames)])


def compute_lissom_flow(frames: np.ndarray) -> np.ndarray:
    with tempfile.TemporaryDirectory() as directory:
        source, target = Path(directory, "gray"), Path(directory, "flow")
        frames.astype(np.float32).tofile(source)
        script = [ROOT / "bench/flow.ts", source, target, *map(str, frames.shape)]
        subprocess.run(["node", ROOT / "dist/cli/main.js", "run", *script], check=True)
        return np.moveaxis(np.fromfile(target, np.float32).reshape(-1, 2, *frames.shape[1:]), 1, -1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("video")
    parser.add_argument("--side", type=int, default=240, help="the shorter side of the frames")
    parser.add_argument("--pairs", type=int, default=30)
    args = parser.parse_args()

    frames = read_gray_frames(args.video, args.side, args.pairs + 1)
    expected, actual = compute_opencv_flow(frames), compute_lissom_flow(frames)
    error, motion = np.linalg.norm(actual - expected, axis=-1), np.linalg.norm(expected, axis=-1)
    moving = motion > 0.5
    results = {
        "mean_error": error.mean(),
        "error_95th_percentile": np.percentile(error, 95),
        "moving_fraction": moving.mean(),
        "moving_mean_flow": motion[moving].mean(),
        "moving_mean_error": error[moving].mean(),
        "moving_median_error": np.median(error[moving]),
        "correlation": np.corrcoef(actual.ravel(), expected.ravel())[0, 1],
    }
    rounded = {name: round(float(value), 3) for name, value in results.items()}
    print(json.dumps({"opencv": cv2.__version__, "shape": expected.shape[:3], **rounded}))


if __name__ == "__main__":
    main()
