// Option schemas that several commands share.

import * as z from "zod";
import { pathList } from "../train/recipe.js";

export const nonEmptyPathsSchema = pathList.pipe(z.array(z.string()).min(1, "expected at least one path"));

/** Rejects the empty string, which an unset shell variable produces and which would mean the working directory. */
export const outputPathSchema = z.string().min(1, "expected a path");
