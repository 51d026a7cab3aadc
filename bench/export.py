"""Write the baseline's hourglass with torch.onnx.export, which needs `pip install onnx onnxscript`.

    python export.py FILE STACKS WIDTH JOINTS HEIGHT INPUT_WIDTH

The settings favor this export: a fixed batch size of 1, a normalized input, and only the last heatmaps as output.
"""

import sys

import torch
from torch import Tensor

from networks import Hourglass


class LastHeatmaps(Hourglass):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x)[-1]


stacks, width, joints, height, input_width = map(int, sys.argv[2:])
network = LastHeatmaps(stacks, width, joints).eval()
torch.onnx.export(network, (torch.randn(1, 3, height, input_width),), sys.argv[1], external_data=False, verbose=False)
