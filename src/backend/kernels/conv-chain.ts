// Trains a chain of convolutions and batch norms with the kernels of native/kernels/cpu/conv-chain.cc.

import { withBackward } from "../../torch/autograd.js";
import { type ChainInput, CPU_KERNELS, chainConvBackward, chainConvForward } from "../../torch/cpu-operators.js";
import type { BatchNormWeights } from "../../torch/nn-functional.js";
import { free } from "../../torch/scope.js";
import type { Tensor, Tensors } from "../../torch/tensor.js";
import type { ConvChain } from "../passes/chains.js";
import { getNodeWeights } from "../passes/rewrite.js";
import { getClampBounds } from "./elementwise.js";
import type { Kernel } from "./kernel.js";
import { backpropagateBatchNorm } from "./norm.js";

export function createChainKernel({ links, output: lastNorm }: ConvChain, weights: Tensors): Kernel {
  const layers = links.map(({ conv, norm }) => ({
    conv: { weight: getNodeWeights(conv, weights).weight, stride: Math.max(...conv.stride) },
    normWeights: getNodeWeights(norm, weights) as BatchNormWeights,
    norm,
  }));
  const parameters = layers.flatMap(({ conv, normWeights }) => [conv.weight, normWeights.weight, normWeights.bias]);

  /** `saved` holds the chain's input, and then the output and the norm's statistics of each convolution. */
  function getConvInput(saved: readonly Tensor[], index: number): ChainInput {
    if (index === 0) return { values: saved[0], bounds: getClampBounds({}) };
    return {
      values: saved[2 * index - 1],
      statistics: saved[2 * index],
      bounds: getClampBounds(layers[index - 1].norm),
    };
  }

  function forward(x: Tensor, residual?: Tensor): { output: Tensor; saved: Tensor[] } {
    const saved = [x];
    for (const [index, { conv, normWeights, norm }] of layers.entries()) {
      saved.push(...chainConvForward(getConvInput(saved, index), conv, normWeights, norm));
    }
    const [convOutput, statistics] = saved.slice(-2);
    const [scale, shift] = statistics.unbind();
    const output = CPU_KERNELS.affine(convOutput, { scale, shift, residual, bounds: getClampBounds(lastNorm) });
    return { output, saved: [...saved, output] };
  }

  function backward(outputGradient: Tensor, saved: Tensor[]): Tensor[] {
    const last = backpropagateBatchNorm(CPU_KERNELS, lastNorm, outputGradient, saved.slice(-3));
    let [gradient, coefficients]: [Tensor, Tensor?] = [last.inputGradient];
    const parameterGradients = last.parameterGradients;
    for (let index = layers.length - 1; index >= 0; index--) {
      const output = { values: saved[2 * index + 1], gradient, coefficients };
      const [inputGradient, inputCoefficients, weightGradient, ...normGradients] = chainConvBackward(
        getConvInput(saved, index),
        layers[index].conv,
        output,
      );
      free(gradient);
      [gradient, coefficients] = [inputGradient, inputCoefficients];
      parameterGradients.unshift(...(index > 0 ? normGradients : []), weightGradient);
    }
    return [gradient, ...last.residualGradients, ...parameterGradients];
  }

  return (inputs) => withBackward({ forward: () => forward(inputs[0], inputs[1]), backward }, ...inputs, ...parameters);
}
