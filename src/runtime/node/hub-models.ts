import type { JobEventListener } from "../../core/events.js";
import { fetchFromHub, isHubName } from "../../platform/hub.js";
import type { ThirdPartyModel } from "../detection/image-model.js";
import { openSession } from "./session.js";

export async function resolveLocalFile(name: string, notify: JobEventListener): Promise<string> {
  return isHubName(name) ? fetchFromHub(name, notify) : name;
}

/** Opens an ONNX file by its path or `hf:` name, for the rest of the job. */
export async function openThirdPartyModel(name: string, notify: JobEventListener): Promise<ThirdPartyModel> {
  return { ...(await openSession(await resolveLocalFile(name, notify))), name };
}
