// Runs the worker entry module named in argv[2], but keeps it accepting job requests until it receives "end".
const originalOnce = process.once.bind(process);
const unrefChannel = process.channel.unref.bind(process.channel);
process.channel.unref = () => process.send("done");
process.once = (eventName, listener) =>
  eventName === "message"
    ? process.on(eventName, (request) => (request === "end" ? unrefChannel() : listener(request)))
    : originalOnce(eventName, listener);
await import(process.argv[2]);
