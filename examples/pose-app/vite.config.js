export default {
  // A missing public/pose.onnx is then a 404, instead of a copy of index.html.
  appType: "mpa",
  worker: { format: "es" },
  // Needed only because this example links to the checkout that it is in.
  server: { fs: { allow: ["../.."] } },
};
