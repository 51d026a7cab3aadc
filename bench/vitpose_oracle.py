"""Print what the transformers library gives for tiny ViTPose models and deterministic inputs, as a reference for tests.

    pip install torch transformers scipy pillow
    python bench/vitpose_oracle.py > tests/tasks/pose/import/vitpose.json

Weights and pixels follow the formulas of tests/support/golden.ts, so only their keys and shapes are printed.
"""

import json
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import VitPoseBackboneConfig, VitPoseConfig, VitPoseForPoseEstimation, VitPoseImageProcessorPil

BOX = [30, 20, 50, 70]
PEAKS = [[20.3, 31.6], [0.2, 40.4], [46.6, 62.7], [10.5, 0.9]]


def create_uniform_array(key: str, shape: list[int]) -> np.ndarray:
    seed = 0x811C9DC5
    for byte in f"golden:{key}".encode():
        seed = (seed ^ byte) * 0x01000193 % 2**32
    h = np.uint32(seed) + np.arange(np.prod(shape), dtype=np.uint32) * np.uint32(0x9E3779B9)
    h = (h ^ (h >> 16)) * np.uint32(0x85EBCA6B)
    h = (h ^ (h >> 13)) * np.uint32(0xC2B2AE35)
    return (((h ^ (h >> 16)) >> 8) / 2**23 - 1).reshape(shape)


def create_weight(key: str, shape: list[int]) -> torch.Tensor:
    u = create_uniform_array(key, shape)
    if key.endswith(("bias", "running_mean")):
        return torch.tensor(0.1 * u).float()
    return torch.tensor(1 + 0.25 * u if len(shape) == 1 else u * np.sqrt(6 / np.prod(shape[1:]))).float()


def run_network(simple: bool) -> dict:
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    backbone = VitPoseBackboneConfig(image_size=[48, 32], out_indices=[2], **sizes)
    names = dict(enumerate(["L_Wrist", "Nose", "R_Wrist"]))
    config = VitPoseConfig(backbone_config=backbone, use_simple_decoder=simple, id2label=names)
    with tempfile.TemporaryDirectory() as directory:
        VitPoseForPoseEstimation(config).save_pretrained(directory)
        file = Path(directory, "model.safetensors")
        saved = load_file(file)
        shapes = {key: list(value.shape) for key, value in saved.items() if value.dim() > 0}
        save_file(saved | {key: create_weight(key, shape) for key, shape in shapes.items()}, file)
        model = VitPoseForPoseEstimation.from_pretrained(directory).eval()
        written = json.loads(Path(directory, "config.json").read_text())
    image = np.floor(128 + 128 * create_uniform_array("pixels", [48, 32, 3])).astype(np.uint8)
    pixels = VitPoseImageProcessorPil(do_affine_transform=False)(image, boxes=[[BOX]], return_tensors="pt")
    heatmaps = model(**pixels).heatmaps
    return {"config": written, "shapes": shapes, "heatmaps": [round(x, 6) for x in heatmaps.flatten().tolist()]}


def probe_conventions() -> dict:
    """Return the source coordinates of a crop's corners, in an image with red = 2x and green = 2y, and decoded peaks."""
    processor = VitPoseImageProcessorPil(do_rescale=False, do_normalize=False)
    y, x = np.mgrid[:120, :120]
    crop = processor(np.dstack([2 * x, 2 * y, 0 * x]).astype(np.uint8), boxes=[[BOX]]).pixel_values[0]
    y, x = np.mgrid[:64, :48]
    maps = [0.9 * np.exp(-((x - a) ** 2 + (y - b) ** 2 + (x - a) * (y - b)) / 8) for a, b in PEAKS]
    heatmaps = torch.tensor(np.array(maps) + 0.05 * create_uniform_array("ripples", [len(PEAKS), 64, 48])).float()[None]
    [[pose]] = processor.post_process_pose_estimation(SimpleNamespace(heatmaps=heatmaps), boxes=[[BOX]])
    corners = [(np.array(crop)[:2, at, at] / 2).tolist() for at in (1, -2)]
    return {"box": BOX, "corners": corners, "peaks": PEAKS} | {
        key: pose[key].tolist() for key in ("keypoints", "scores")
    }


with torch.no_grad():
    networks = {"simple": run_network(True), "classic": run_network(False)}
print(json.dumps({"transformers": transformers.__version__, "networks": networks} | probe_conventions()))
