// A preload module (NODE_OPTIONS=--import) that makes the native bridge report VNNI on any processor, so that a
// teacher takes the int8 path. oneDNN still computes int8 without VNNI, but more slowly and with other rounding.
import { createRequire } from "node:module";
import { isMainThread } from "node:worker_threads";

if (isMainThread && process.env.LISSOM_BRIDGE) {
  const require = createRequire(import.meta.url);
  const bridgePath = require.resolve(process.env.LISSOM_BRIDGE);
  const bridge = require(bridgePath);
  const getCapabilities = () => ({ ...bridge.getCapabilities(), cpuInt8: true });
  require.cache[bridgePath].exports = Object.create(bridge, { getCapabilities: { value: getCapabilities } });
}
