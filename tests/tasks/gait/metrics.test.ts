import { describe, expect, test } from "vitest";
import { UserError } from "../../../src/core/errors.js";
import { mean, range } from "../../../src/core/math.js";
import { Random } from "../../../src/core/random.js";
import { detectProtocol } from "../../../src/tasks/gait/metrics/benchmarks.js";
import { mapProbeDistances } from "../../../src/tasks/gait/metrics/distances.js";
import { PROTOCOL_NAMES, splitByHalves, splitByLists } from "../../../src/tasks/gait/metrics/protocols.js";
import { searchGallery } from "../../../src/tasks/gait/metrics/ranking.js";
import { scoreRetrieval } from "../../../src/tasks/gait/metrics/retrieval.js";
import { calibrateThreshold, computeOpenSetMetrics } from "../../../src/tasks/gait/metrics/threshold.js";
import { computeClassicalMds } from "../../../src/tasks/gait/visualization.js";
import { liveTensorCount } from "../../../src/torch/scope.js";
import { devices } from "../../support/engine.js";
import { computeMaxAbsError } from "../../support/golden.js";
import { hasSharedData, readSharedJson } from "../../support/shared.js";

const createSequence = (person, condition, view, ...values) => ({
  person,
  condition,
  view,
  embedding: new Float32Array(values),
});
const scoreSequences = (sequences, protocol = "default", probeNames = undefined) =>
  scoreRetrieval(sequences, { partCount: 1, protocol, lists: { probes: probeNames } });
const computeDistanceMatrix = (split, options) => mapProbeDistances(split, options, (_, distances) => [...distances]);

const toSubjectId = (subjectIndex) => String(subjectIndex).padStart(5, "0");

/** Creates a sequence for each subject, condition and view, whose 1D embedding is `getValue(subjectIndex)`. */
const createSequenceGrid = (subjectCount, conditions, views, getValue) =>
  range(subjectCount).flatMap((person) =>
    conditions.flatMap((condition) =>
      views.map((view) => createSequence(toSubjectId(person), condition, view, getValue(person))),
    ),
  );

const CONDITIONS = {
  "casia-b": ["nm-01", "nm-02", "nm-05", "bg-01", "cl-02"],
  gait3d: ["camid0_videoid1", "camid3_videoid2"],
  ccpg: ["U0_D0", "U0_D0_BG", "U0_D3", "U1_D0", "U1_D1", "U3_D3"],
  sustech1k: ["00-nm", "01-nm", "02-bg-ub"],
  oumvlp: ["00", "01"],
  grew: ["01", "02"],
  freegait: ["devid_1", "devid0"],
  listed: ["door", "hall"],
  default: ["1", "2"],
};
const getProbeNames = (protocol) =>
  ["gait3d", "freegait", "listed"].includes(protocol)
    ? range(50).map((id) => `${toSubjectId(id)}-${CONDITIONS[protocol][0]}-000`)
    : undefined;
const createProtocolSequences = (protocol, getValue) =>
  createSequenceGrid(50, CONDITIONS[protocol], protocol === "grew" ? ["4XPn5Z28"] : ["000", "090"], getValue);

describe.each(devices)("mapProbeDistances on %s", (device) => {
  const embeddingDim = 256;
  const partCount = 4;
  const computeReferenceDistance = (a, b) =>
    mean(
      range(partCount).map((p) =>
        Math.hypot(...range(embeddingDim).map((d) => a[d * partCount + p] - b[d * partCount + p])),
      ),
    );

  test("is accurate for equal, near and distant vectors, and leaks no tensor", () => {
    const random = new Random("distances");
    const probes = range(3).map(() =>
      createSequence("", "", "", ...range(embeddingDim * partCount).map(() => 2 * random.normal())),
    );
    const gallery = probes.flatMap(({ embedding }) =>
      [0, 1e-7, 1e-5, 1e-3, 1].map((noise) =>
        createSequence("", "", "", ...embedding.map((x) => x + noise * random.normal())),
      ),
    );
    const initialTensorCount = liveTensorCount();
    const expected = probes.flatMap((a) => gallery.map((b) => computeReferenceDistance(a.embedding, b.embedding)));
    expect(
      computeMaxAbsError(computeDistanceMatrix({ probes, gallery }, { partCount, device }).flat(), expected),
    ).toBeLessThan(1e-5);
    expect(liveTensorCount()).toBe(initialTensorCount);
  });

  test("preserves probe and gallery indices across blocks", () => {
    const createCollinearSequences = (count) => range(count).map((x) => createSequence("", "", "", x));
    const expected = range(600).flatMap((a) => range(300).map((b) => Math.abs(a - b)));
    const actual = computeDistanceMatrix(
      { probes: createCollinearSequences(600), gallery: createCollinearSequences(300) },
      { partCount: 1, device },
    ).flat();
    expect(computeMaxAbsError(actual, expected)).toBe(0);
  });
});

describe.each(PROTOCOL_NAMES)("the %s protocol", (protocol) => {
  const probeNames = getProbeNames(protocol);

  test("is detected from the labels", () => {
    expect(detectProtocol(createProtocolSequences(protocol, Number), { probes: probeNames })).toBe(protocol);
  });

  test("scores 100 on every metric for perfect embeddings", () => {
    const { metrics, breakdown } = scoreSequences(createProtocolSequences(protocol, Number), protocol, probeNames);
    expect(Object.keys(metrics)).toEqual([
      "rank1",
      "rank5",
      ...(probeNames || protocol === "grew" ? ["rank10"] : []),
      "map",
      "minp",
    ]);
    expect(new Set(Object.values({ ...metrics, ...breakdown }))).toEqual(new Set([100]));
  });

  test("returns probe scores, grouped by subject, whose weighted mean is Rank-1", () => {
    const random = new Random("marks");
    const unbalancedSequences = createProtocolSequences(protocol, (person) => person + random.normal()).filter(
      ({ person, view }) => person % 3 > 0 || view !== "090",
    );
    const { metrics, probeScores } = scoreSequences(unbalancedSequences, protocol, probeNames);
    const weightedMean =
      mean(probeScores.map(({ score, weight }) => score * weight)) / mean(probeScores.map(({ weight }) => weight));
    // The benchmarks round each pair of views to hundredths.
    expect(Math.abs(weightedMean - metrics.rank1)).toBeLessThan(0.005);
    expect(new Set(probeScores.map(({ group }) => group)).size).toBe(50);
  });

  test.each([0.3, Number.NaN])("scores at chance level when every embedding is %d", (value) => {
    const identicalSequences = createProtocolSequences(protocol, () => value);
    const { metrics } = scoreSequences(identicalSequences, protocol, probeNames);
    expect(metrics.rank1).toBeCloseTo(2, 5);
    for (const metricValue of Object.values(metrics)) expect(metricValue).toBeLessThanOrEqual(20);
  });

  test("states its requirement when no probe has a true match", () => {
    const unmatchedSequences = createProtocolSequences(protocol, Number).map((sequence, index) => ({
      ...sequence,
      person: `${index}`,
    }));
    for (const sequences of [unmatchedSequences, []]) {
      expect(() => scoreSequences(sequences, protocol, probeNames)).toThrow(UserError);
      expect(() => scoreSequences(sequences, protocol, probeNames)).toThrow(`The ${protocol} protocol requires`);
    }
  });
});

test("detectProtocol returns the default for labels that only partly match a benchmark", () => {
  const partialMatches = [["nm-01", "nm-02"], [...CONDITIONS["casia-b"], "running"], ["00-nm", "01-nm"], ["U0_D0"], []];
  for (const conditions of partialMatches)
    expect(detectProtocol(createSequenceGrid(2, conditions, ["000"], Number))).toBe("default");
  expect(detectProtocol(createProtocolSequences("default", Number), { probes: ["nobody-1-000"] })).toBe("default");
});

test("scoreRetrieval omits a benchmark subset that has no probes", () => {
  const { breakdown, probeCount } = scoreSequences(
    createSequenceGrid(3, ["nm-01", "bg-01"], ["000", "090"], Number),
    "casia-b",
  );
  expect({ breakdown, probeCount }).toEqual({ breakdown: { BG: 100 }, probeCount: 6 });
});

describe("the default protocol on custom data", () => {
  test("splits each subject's sequences into halves in natural order", () => {
    const { gallery, probes } = splitByHalves(createSequenceGrid(1, ["10", "2", "1", "11", "3"], [""], Number));
    expect(gallery.map(({ condition }) => condition)).toEqual(["1", "2"]);
    expect(probes.map(({ condition }) => condition)).toEqual(["3", "10", "11"]);
  });

  test("ranks against the entire gallery if there is one view", () => {
    // The probes find their matches at ranks 1 and 3, and at 2 and 3.
    const sequences = [
      ...[0, 4, -1, 2.1].map((x, i) => createSequence("ann", `${i}`, "", x)),
      createSequence("bob", "0", "", 1),
    ];
    const { metrics, breakdown, probeCount } = scoreSequences(sequences);
    expect(metrics).toMatchObject({ rank1: 50, rank5: 100 });
    expect(metrics.map).toBeCloseTo(100 * mean([1, 2 / 3, 1 / 2, 2 / 3]), 9);
    expect(metrics.minp).toBeCloseTo(200 / 3, 9);
    expect({ breakdown, probeCount }).toEqual({ breakdown: {}, probeCount: 2 });
  });

  // Ann's side view is nearer to Bob's front view than to her own.
  const createTwoViewSequences = (conditions) =>
    conditions.flatMap((condition) => [
      createSequence("ann", condition, "front", 0),
      createSequence("ann", condition, "side", 6),
      createSequence("bob", condition, "front", 10),
      createSequence("bob", condition, "side", 11),
    ]);
  const crossViewMetrics = { rank1: 75, rank5: 100, map: 87.5, minp: 87.5 };

  test("ranks across views if there are several", () => {
    const breakdown = { "same view": 100, "view front": 100, "view side": 50 };
    expect(scoreSequences(createTwoViewSequences(["1", "2"]))).toEqual({
      metrics: crossViewMetrics,
      breakdown,
      probeCount: 4,
      probeScores: expect.any(Array),
      results: expect.any(Array),
      getRankAccuracy: expect.any(Function),
    });
  });

  test("never matches a sequence with itself if each view has one sequence", () => {
    const breakdown = { "view front": 100, "view side": 50 };
    expect(scoreSequences(createTwoViewSequences(["1"]))).toEqual({
      metrics: crossViewMetrics,
      breakdown,
      probeCount: 4,
      probeScores: expect.any(Array),
      results: expect.any(Array),
      getRankAccuracy: expect.any(Function),
    });
  });

  test("ranks against the entire gallery if each subject has a separate view", () => {
    const sequences = createSequenceGrid(3, ["1", "2"], [""], Number).map((sequence) => ({
      ...sequence,
      view: sequence.person,
    }));
    expect(scoreSequences(sequences).metrics).toEqual({ rank1: 100, rank5: 100, map: 100, minp: 100 });
  });
});

test("computeClassicalMds returns NaN points, without throwing, if a distance is not finite", () => {
  const distances = range(3).map((row) => range(3).map((column) => (row === column ? 0 : Number.NaN)));
  expect(computeClassicalMds(distances)).toEqual(Array(3).fill({ x: Number.NaN, y: Number.NaN }));
});

describe("open-set identification", () => {
  const searchHalves = (sequences) => searchGallery(splitByHalves(sequences), { partCount: 1 });
  /** Subject n has a gallery embedding of 10n and a probe embedding of 10n + offsets[n]. */
  const createOffsetProbes = (offsets) =>
    offsets.flatMap((offset, n) => [
      createSequence(`${n}`, "1", "", 10 * n),
      createSequence(`${n}`, "2", "", 10 * n + offset),
    ]);

  test("is midway between the genuine and impostor distances if they are separable", () => {
    expect(calibrateThreshold(searchHalves(createOffsetProbes([1, 2])))).toEqual({
      distance: 5.5,
      falseAccepts: 0,
      falseRejects: 0,
    });
  });

  test("equalizes the false accept and false reject rates", () => {
    // The genuine distances are 1, 2, 3 and 8, and the impostor distances are 9, 8, 7 and 2.
    const threshold = calibrateThreshold(searchHalves(createOffsetProbes([1, 2, 3, -8])));
    expect(threshold).toEqual({ distance: 5, falseAccepts: 25, falseRejects: 25 });
  });

  test("excludes a sequence's distance to itself", () => {
    const sequences = [
      createSequence("a", "", "0", 0),
      createSequence("a", "", "90", 2),
      createSequence("b", "", "0", 10),
      createSequence("b", "", "90", 12),
    ];
    expect(calibrateThreshold(searchHalves(sequences))).toEqual({ distance: 5, falseAccepts: 0, falseRejects: 0 });
  });

  test("reports 100% false accepts for identical embeddings", () => {
    const identicalSequences = createSequenceGrid(3, ["1", "2"], [""], () => 1);
    expect(calibrateThreshold(searchHalves(identicalSequences))).toEqual({
      distance: 0,
      falseAccepts: 100,
      falseRejects: 0,
    });
  });

  test("counts a true accept only if the probe is also identified correctly", () => {
    // The last probe is 8 from its own subject, and 2 from another.
    expect(computeOpenSetMetrics(searchHalves(createOffsetProbes([1, 2, 3, -8])), 8)).toEqual({
      "threshold TAR": 75,
      "threshold FAR": 75,
      "threshold FRR": 0,
    });
  });

  test("measures the true accept rate at the threshold that accepts 1% of the impostors", () => {
    const results = range(200).map((index) => ({ nearest: { genuine: index / 10, impostor: 5 + index } }));
    // Two impostors may be accepted, so the threshold is just below the third, at 7. That accepts 70 of the probes.
    expect(computeOpenSetMetrics(results)).toEqual({ "TAR at 1% FAR": 35 });
    expect(computeOpenSetMetrics(results.slice(0, 99))).toEqual({});
  });

  test("returns no threshold without two subjects and a probe", () => {
    expect(calibrateThreshold(searchHalves(createOffsetProbes([1])))).toBeUndefined();
    expect(calibrateThreshold(searchHalves(createSequenceGrid(3, ["1"], [""], Number)))).toBeUndefined();
    expect(calibrateThreshold(searchHalves([]))).toBeUndefined();
  });
});

describe.skipIf(!hasSharedData)("scoreRetrieval matches OpenGait's evaluator", () => {
  function scoreReferenceCase(name, protocol) {
    const { labels, types, views, embeddings, probeSet, ...rest } = readSharedJson("golden/metrics/gait.json")[name];
    const [, embeddingDim, partCount] = embeddings.shape;
    const getEmbeddingValues = (i) =>
      embeddings.data.slice(i * embeddingDim * partCount, (i + 1) * embeddingDim * partCount);
    const sequences = labels.map((person, i) => createSequence(person, types[i], views[i], ...getEmbeddingValues(i)));
    expect(detectProtocol(sequences, { probes: probeSet })).toBe(protocol);
    return {
      ...rest,
      sequences,
      partCount,
      probeSet,
      ...scoreRetrieval(sequences, { partCount, protocol, lists: { probes: probeSet } }),
    };
  }

  function expectMetricsClose(actual, expected) {
    for (const [name, metricValue] of Object.entries(expected))
      expect(Math.abs(actual[name] - metricValue), name).toBeLessThan(0.01);
  }

  test("CASIA-B", () => {
    const { metrics, breakdown, expected } = scoreReferenceCase("casiaB", "casia-b");
    expectMetricsClose(breakdown, { NM: expected.NM.rank1, BG: expected.BG.rank1, CL: expected.CL.rank1 });
    expectMetricsClose(metrics, { rank1: mean(Object.values(expected).map(({ rank1 }) => rank1)) });
  });

  test("SUSTech1K", () => {
    const { metrics, breakdown, expected } = scoreReferenceCase("sustech1k", "sustech1k");
    for (const [subset, { rank1, rank5 }] of Object.entries(expected)) {
      expectMetricsClose(breakdown, { [subset]: rank1, [`${subset} rank5`]: rank5 });
    }
    expectMetricsClose(metrics, { rank1: expected.Overall.rank1, rank5: expected.Overall.rank5 });
  });

  test("CCPG", () => {
    const { metrics, breakdown, expected } = scoreReferenceCase("ccpg", "ccpg");
    for (const [subset, { rank1, reidRank1, reidMAP, reidMINP }] of Object.entries(expected)) {
      expectMetricsClose(breakdown, {
        [subset]: rank1,
        [`${subset} reid rank1`]: reidRank1,
        [`${subset} reid map`]: reidMAP,
        [`${subset} reid minp`]: reidMINP,
      });
    }
    expectMetricsClose(metrics, { map: mean(Object.values(expected).map(({ reidMAP }) => reidMAP)) });
  });

  test("Gait3D", () => {
    const { metrics, probeCount, expected, sequences, partCount, probeSet, probeToGalleryDistances } =
      scoreReferenceCase("gait3d", "gait3d");
    const { mAP: map, mINP: minp, ...ranks } = expected;
    expectMetricsClose(metrics, { ...ranks, map, minp });
    expect(probeCount).toBe(11);
    const distances = computeDistanceMatrix(splitByLists(sequences, { probes: probeSet }), { partCount });
    expect(computeMaxAbsError(distances.flat(), probeToGalleryDistances.flat())).toBeLessThan(1e-5);
  });
});
