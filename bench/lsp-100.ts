// LSP, from the directory in $LSP, with the labels of only its first 100 training images.
import { openPoseDataset, type PoseDataset, type PoseSplit } from "lissom/engine";

export default async function openLspSubset(): Promise<PoseDataset> {
  const lsp = await openPoseDataset(process.env.LSP ?? "lsp", {});
  const trainSplit = (await lsp.splits.train?.()) as PoseSplit;
  const selectedImages = new Set(trainSplit.people.slice(0, 100).map(({ image }) => image));
  return {
    ...lsp,
    splits: { ...lsp.splits, train: async () => trainSplit.select((image) => selectedImages.has(image)) },
  };
}
