import { basename, dirname, join, relative, sep } from "node:path";
import { partition } from "es-toolkit";
import pLimit from "p-limit";
import { compareNatural } from "../../../core/collections.js";
import { rethrowWithHint, UserError } from "../../../core/errors.js";
import { createNoteEvent, type JobEventListener } from "../../../core/events.js";
import type { NdArray } from "../../../core/ndarray.js";
import { logSkippedFiles } from "../../../data/skipped-files.js";
import { isDirectory, listFiles } from "../../../formats/directories.js";
import { isImagePath } from "../../../media/images.js";
import { isVideoPath } from "../../../media/video-probe.js";
import { readVideo } from "../../../media/video-reader.js";
import { ensureFfmpeg } from "../../../platform/install/ffmpeg.js";
import { createHumanSegmenter, MAX_MASK_SHORT_SIDE, type Segmenter } from "../../../runtime/detection/segmenter.js";
import { extractGaitSequence, GAIT_FRAME_RATE } from "../../../runtime/gait/extraction.js";
import { openThirdPartyModel } from "../../../runtime/node/hub-models.js";
import type { Modality } from "../datasets/dataset.js";
import { type DiscoveredPaths, discoverSequences, throwNoSequencesFound } from "../datasets/discovery.js";
import { isPickleName } from "../datasets/files.js";
import { labelSequences } from "../datasets/open.js";
import type { VideoSequenceReader } from "../loader.js";

const PP_HUMANSEG_REPOSITORY = "hf:opencv/human_segmentation_pphumanseg";
const PP_HUMANSEG_MODEL = `${PP_HUMANSEG_REPOSITORY}/human_segmentation_pphumanseg_2023mar.onnx`;

async function discoverInputs(path: string): Promise<DiscoveredPaths> {
  const inputs = await discoverSequences(path);
  return inputs.sequencePaths.length + inputs.videoPaths.length > 0 ? inputs : throwNoSequencesFound(path);
}

/** Whether the files of one directory are videos with at most one image for each and one more, and no silhouettes. */
function areVideosWithThumbnails(paths: readonly string[]): boolean {
  const videoCount = paths.filter(isVideoPath).length;
  return videoCount > 0 && paths.filter(isImagePath).length <= videoCount + 1 && !paths.some(isPickleName);
}

/** Like `discoverInputs`, but does not mistake thumbnails for a sequence, and logs the files that are not inputs. */
async function discoverPredictionInputs(root: string, notify: JobEventListener): Promise<DiscoveredPaths> {
  const inputs = await discoverInputs(root);
  if (!(await isDirectory(root))) return inputs;
  const files = await listFiles(root, () => true);
  const filesByDirectory = Map.groupBy(files, (path) => dirname(path));
  const getDirectoryFiles = (path: string): string[] => filesByDirectory.get(join(path, ".")) ?? [];
  const [videoDirectories, sequencePaths] = partition(inputs.sequencePaths, (path) =>
    areVideosWithThumbnails(getDirectoryFiles(path)),
  );
  const videoPaths = [...inputs.videoPaths, ...videoDirectories.flatMap(getDirectoryFiles).filter(isVideoPath)];
  const isSequenceFile = (path: string): boolean =>
    isImagePath(path) || isPickleName(path) || basename(path).toLowerCase() === "keypoints.json";
  const sequenceFiles = sequencePaths.flatMap(getDirectoryFiles).filter(isSequenceFile);
  const usedPaths = new Set([...sequencePaths, ...sequenceFiles, ...videoPaths]);
  const skippedPaths = files.filter((path) => !usedPaths.has(path));
  logSkippedFiles(root, skippedPaths, "only silhouette sequences, and videos that have none, are read", notify);
  return { sequencePaths, videoPaths: videoPaths.sort(compareNatural) };
}

const mergePaths = ({ sequencePaths, videoPaths }: DiscoveredPaths): string[] =>
  [...sequencePaths, ...videoPaths].sort(compareNatural);

/** Lists the silhouette sequences and videos at or under `path`. Throws if there are none. */
export async function listInputPaths(path: string): Promise<string[]> {
  return mergePaths(await discoverInputs(path));
}

/** Lists the silhouette sequences and videos to embed, at or under each of `inputs`. */
export async function listPredictionPaths(inputs: readonly string[], notify: JobEventListener): Promise<string[]> {
  return (await Promise.all(inputs.map((input) => discoverPredictionInputs(input, notify)))).flatMap(mergePaths);
}

/** Lists the silhouette sequences and videos under `root`, which must have one subdirectory per subject. */
export async function listLabelledInputs(
  root: string,
  notify: JobEventListener,
): Promise<readonly { person: string; path: string }[]> {
  const { sequencePaths, videoPaths } = await discoverPredictionInputs(root, notify);
  const labelledVideos = videoPaths.map((path) => {
    const [person, ...remainingSegments] = relative(root, path).split(sep);
    if (remainingSegments.length === 0) throw new UserError(`${path}: this video is not in a subject directory.`);
    return { person, path };
  });
  return [...(sequencePaths.length > 0 ? labelSequences(root, sequencePaths).walks : []), ...labelledVideos];
}

async function loadSegmenter(source: string, onEvent: JobEventListener): Promise<Segmenter> {
  const modelSource = source === PP_HUMANSEG_REPOSITORY ? PP_HUMANSEG_MODEL : source;
  const hint = "Pass a local ONNX file as --segmenter, or omit --segmenter for a fixed camera.";
  return createHumanSegmenter(
    await openThirdPartyModel(modelSource, onEvent).catch(rethrowWithHint("The segmenter", hint)),
  );
}

/** Creates a reader that extracts the longest gait sequence of a video. Without a segmenter it subtracts the background. */
export async function createVideoSequenceReader(
  modality: Modality,
  segmenterSource: string | undefined,
  onEvent: JobEventListener,
): Promise<VideoSequenceReader> {
  if (modality !== "silhouette") {
    throw new UserError(
      "The model requires skeletons, which are not extracted from video. " +
        "Pass sequence directories that contain both silhouettes and skeletons.",
    );
  }
  await ensureFfmpeg(onEvent);
  const segmenter = segmenterSource === undefined ? undefined : await loadSegmenter(segmenterSource, onEvent);

  async function readVideoSequence(path: string, height: number): Promise<NdArray<Uint8Array>> {
    const frames = readVideo({ path }, { frameRate: GAIT_FRAME_RATE, shortSide: MAX_MASK_SHORT_SIDE });
    const { silhouettes, start, otherSequenceCount } = await extractGaitSequence(frames, path, segmenter, height);
    if (otherSequenceCount > 0) {
      const startSeconds = (start.frame / GAIT_FRAME_RATE).toFixed(1);
      onEvent(
        createNoteEvent(
          `${path} contains ${otherSequenceCount + 1} gait sequences. ` +
            `Using the longest, which starts at the ${start.side} of the frame at ${startSeconds} s.`,
        ),
      );
    }
    return silhouettes;
  }

  // Videos are read one at a time: each extraction buffers a window of frames, and all of them run on the main thread.
  const runSerially = pLimit(1);
  return (path, height) => runSerially(readVideoSequence, path, height);
}
