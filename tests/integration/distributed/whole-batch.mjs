/** A custom method whose losses couple the samples of a batch. It is not `divisible`, so it receives the whole batch. */
export default () => ({
  outputs: { student: ["logits"], teacher: ["logits"] },
  terms: ({ student: { logits }, teachers: [teacher], batch, labelledRows }) => ({
    extremes: logits.max(0).sub(teacher.logits.mean(0)).square().mean(),
    labelled: logits.mean(1).sub(batch.labels).slice(0, 0, labelledRows).sum().square().div(100),
  }),
});
