import { describe, expect, it } from "vitest";
import { createBlankJpeg, readPoseFiles } from "../../../support/pose-data.js";

const jpegBytes = await createBlankJpeg(200, 100);
const JOINT_NAMES = ["nose", "left_wrist", "right_wrist"];
const POSE = [
  { x: 50, y: 20 },
  { x: 70, y: 50 },
  { x: 30, y: 55 },
];
const SHIFTED_POSE = POSE.map(({ x, y }) => ({ x: x + 100, y }));
const listPoses = ({ people }) => people.map(({ joints }) => joints);

describe("CVAT's XML", () => {
  const createImage = (shapes, attributes = 'name="a.jpg"') =>
    `<image id="0" ${attributes} width="200" height="100">${shapes}</image>`;
  const readXml = (content, files = { "images/a.jpg": jpegBytes }, options = {}) =>
    readPoseFiles(
      {
        "annotations.xml": `<?xml version="1.0"?><annotations><version>1.1</version>${content}</annotations>`,
        ...files,
      },
      options,
    );
  const createPoints = (pose, getAttributes = () => "") =>
    pose
      .map(({ x, y }, joint) => `<points label="${JOINT_NAMES[joint]}" points="${x},${y}" ${getAttributes(joint)}/>`)
      .join("");
  const SHAPE = '<points label="person" points="50.00,20.00;70.00,50.00;30.00,55.00"></points>';

  it("reads a points shape as numbered joints, and rejects one with fewer points", async () => {
    const { layout, skeleton, train } = await readXml(createImage(SHAPE));
    expect([layout, skeleton.joints, listPoses(train)]).toEqual(["CVAT", ["1", "2", "3"], [POSE]]);
    const shortShape = '<points label="person" points="1,2;3,4"/>';
    await expect(readXml(createImage(SHAPE + SHAPE) + createImage(shortShape, 'name="b.jpg"'))).rejects.toThrow(
      /b\.jpg.*has 2 points, but most have 3/,
    );
  });

  it("reads skeletons with their grouped boxes, and logs other shapes", async () => {
    const points = createPoints(POSE, (joint) => ["", 'occluded="1"', 'outside="1"'][joint]);
    const box = '<box label="person" group_id="1" xtl="10" ytl="10" xbr="91" ybr="71"/>';
    const { skeleton, train, notes } = await readXml(
      createImage(`<skeleton label="person" group_id="1">${points}</skeleton>${box}<polygon label="mat"/>`),
    );
    expect([skeleton.joints, listPoses(train)]).toEqual([JOINT_NAMES, [[POSE[0], POSE[1], null]]]);
    expect([train.people[0].box.width, notes]).toEqual([100, expect.stringMatching(/annotations: polygon \(1\)\.$/)]);
  });

  it("separates people whose joints are single points by their groups", async () => {
    const shapes = [POSE, SHIFTED_POSE]
      .map((pose, index) => createPoints(pose, () => `group_id="${index + 1}"`))
      .join("");
    expect(listPoses((await readXml(createImage(shapes))).train)).toEqual([POSE, SHIFTED_POSE]);
    await expect(readXml(createImage(shapes.replace(/group_id="\d"/g, "")))).rejects.toThrow("labelled twice");
  });

  it("reads a project's subsets as splits", async () => {
    const images = ["Train", "Test"].map((subset) => createImage(SHAPE, `name="&#233;&amp;.jpg" subset="${subset}"`));
    const { counts, test } = await readXml(images.join(""), {
      "images/Train/é&.jpg": jpegBytes,
      "images/Test/é&.jpg": jpegBytes,
    });
    expect([counts, test.people[0].image]).toEqual([{ train: 1, test: 1 }, expect.stringContaining("Test/é&.jpg")]);
  });

  it.each([
    ['<track id="0" label="person"></track>', "CVAT for images 1.1"],
    ["<image>", "not valid XML"],
    [createImage(SHAPE.replace("20.00", "x")), "points"],
    [createImage(""), "has no keypoint annotations"],
  ])("reports invalid file %#", (content, message) => expect(readXml(content)).rejects.toThrow(message));
});

describe("Label Studio's JSON", () => {
  const size = { original_width: 200, original_height: 100 };
  const createKeypoints = (pose, parentID) =>
    pose.map(({ x, y }, joint) => ({
      ...size,
      parentID,
      type: "keypointlabels",
      value: { x: x / 2, y, width: 0.5, keypointlabels: [JOINT_NAMES[joint]] },
    }));
  const createRectangle = (id, x, width = 40) => ({
    ...size,
    id,
    type: "rectanglelabels",
    value: { x, y: 5, width, height: 90, rectanglelabels: ["person"] },
  });
  const readTask = (annotations, image = "/data/upload/1/a.jpg", path = "images/a.jpg") =>
    readPoseFiles({ "export.json": [{ id: 1, data: { img: image }, annotations }], [path]: jpegBytes });

  it.each([
    ["/data/upload/1/0123abcd-a.jpg", "images/0123abcd-a.jpg"],
    ["/data/upload/1/0123abcd-a.jpg", "a.jpg"],
    ["/data/local-files/?d=gym/a%20b.jpg", "gym/a b.jpg"],
    ["s3://bucket/a.jpg?signature=1", "images/a.jpg"],
  ])("finds %s at %s", async (url, path) => {
    const { layout, skeleton, train } = await readTask([{ result: createKeypoints(POSE) }], url, path);
    expect([layout, skeleton.joints, listPoses(train)]).toEqual(["Label Studio", JOINT_NAMES, [POSE]]);
  });

  it("reads labels that are never linked or repeated as another category, even inside a rectangle", async () => {
    const corner = { ...size, type: "keypointlabels", value: { x: 20, y: 50, keypointlabels: ["corner"] } };
    const people = [
      createRectangle("a", 5),
      createRectangle("b", 55),
      ...createKeypoints(POSE, "a"),
      ...createKeypoints(SHIFTED_POSE, "b"),
    ];
    const tasks = [{ data: { img: "a.jpg" }, annotations: [{ result: [...people, corner] }] }];
    const { train, notes } = await readPoseFiles({ "export.json": tasks, "a.jpg": jpegBytes }, { category: "person" });
    expect([listPoses(train), notes]).toEqual([[POSE, SHIFTED_POSE], expect.stringContaining("not default (1 joint)")]);
  });

  it.each([
    ["their parents", [createRectangle("a", 0, 100), createRectangle("b", 0, 100)], ["a", "b"]],
    ["the rectangles that contain them", [createRectangle("a", 5), createRectangle("b", 55)], []],
  ])("assigns keypoints to %s", async (_, rectangles, parentIds) => {
    const keypoints = [POSE, SHIFTED_POSE].flatMap((pose, index) => createKeypoints(pose, parentIds[index]));
    expect(listPoses((await readTask([{ result: [...rectangles, ...keypoints] }])).train)).toEqual([
      POSE,
      SHIFTED_POSE,
    ]);
  });

  it("rejects two people who cannot be separated", async () => {
    const result = [POSE, SHIFTED_POSE].flatMap((pose) => createKeypoints(pose));
    await expect(readTask([{ result }])).rejects.toThrow(/a\.jpg: its keypoints cannot be assigned to people/);
  });

  it("reads the last submitted annotation, and logs what it leaves out", async () => {
    const { train, notes } = await readTask([
      { result: createKeypoints(SHIFTED_POSE) },
      { result: [...createKeypoints(POSE), createRectangle("a", 55), { type: "choices", value: { choices: ["a"] } }] },
      { result: [], was_cancelled: true },
    ]);
    expect(listPoses(train)).toEqual([POSE]);
    expect(notes).toMatch(/choices \(1\), another annotation .* \(1\), rectangle without keypoints \(1\)/);
  });
});

describe("DeepLabCut's CSV", () => {
  const HEADER =
    "scorer,,,a,a,a,a,a,a\nbodyparts,,,nose,nose,left_wrist,left_wrist,right_wrist,right_wrist\ncoords,,,x,y,x,y,x,y\n";
  const createVideo = (name, text) => ({
    [`labeled-data/${name}/CollectedData_a.csv`]: text,
    [`labeled-data/${name}/0.jpg`]: jpegBytes,
  });

  it("reads every video of a project, in the old and the new form and as a spreadsheet saves them", async () => {
    const { layout, skeleton, train } = await readPoseFiles({
      "config.yaml": "scorer: a\nbodyparts: [nose]",
      ...createVideo("one", `${HEADER}labeled-data,one,0.jpg,50,20,70,50,30,55\n`),
      ...createVideo(
        "three",
        `${HEADER}labeled-data,three,0.jpg,50.0,20,70,50,30,55`.replaceAll(",", ";").replace("50.0", "50,0"),
      ),
      ...createVideo("two", `${HEADER.replaceAll(",,,", ",")}labeled-data\\two\\0.jpg,50,20,70,50,,\r\n`),
    });
    expect([layout, skeleton.joints]).toEqual(["DeepLabCut", JOINT_NAMES]);
    expect(listPoses(train)).toEqual([POSE, POSE, [POSE[0], POSE[1], null]]);
  });

  it("reads each individual that has labels, and unique body parts as another category", async () => {
    const files = createVideo(
      "one",
      [
        "individuals,m1,m1,m1,m1,m2,m2,m2,m2,m3,m3,m3,m3,single,single",
        `bodyparts,${"nose,nose,tail,tail,".repeat(3)}corner,corner`,
        `coords${",x,y".repeat(7)}`,
        "0.jpg,50,20,70,50,150,20,170,50,,,,,5,5",
      ].join("\n"),
    );
    await expect(readPoseFiles(files)).rejects.toThrow(/animal \(2 joints\), single \(1 joint\)/);
    const { train } = await readPoseFiles(files, { category: "animal" });
    expect(listPoses(train)).toEqual([POSE.slice(0, 2), SHIFTED_POSE.slice(0, 2)]);
  });

  it.each([
    [
      createVideo("one", `${HEADER}labeled-data,one,0.jpg,50,20,70,50,30,`),
      "row 4: right_wrist has only one coordinate",
    ],
    [createVideo("one", `${HEADER}labeled-data,one,0.jpg,50,20,70,50,30,?`), '"?" is not a number'],
    [createVideo("one", `${HEADER}labeled-data,one,0.jpg,50,20`), "has 5 cells, expected 9"],
    [createVideo("one", HEADER.replace("x,y", "y,x")), "one x column"],
    [createVideo("one", "a,b"), "header rows"],
    [{ "labeled-data/one/CollectedData_a.h5": "" }, "has no CSV copy"],
  ])("reports invalid project %#", (files, message) => expect(readPoseFiles(files)).rejects.toThrow(message));
});
