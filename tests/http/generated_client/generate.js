// Generates a TypeScript client from an OpenAPI document, and prints the results of some calls with it.
// Usage: node generate.js DOCUMENT OUTPUT_DIRECTORY BASE_URL API_KEY
import { join } from "node:path";
import { createClient } from "@hey-api/openapi-ts";

const [input, outputDirectory, baseUrl, auth] = process.argv.slice(2);
const output = { path: outputDirectory, module: { extension: ".ts" } };
await createClient({ input, output, logs: { level: "silent", file: false } });
const api = await import(join(outputDirectory, "index.ts"));

const options = { baseUrl, auth };
const node = { id: "generated", type: "user", neighbors: ["1", "2"], relations: "rated" };
const results = {
  recommend: await api.recommend({ ...options, body: { nodes: [node], type: "item", k: 3 } }),
  upsert: await api.upsert({ ...options, body: { nodes: [node] } }),
  flush: await api.flush({ ...options, body: {} }),
  info: await api.info(options),
  rollback: await api.rollback({ ...options, body: {} }),
};
const entries = Object.entries(results).map(([name, { data, error }]) => [name, data ?? error]);
console.log(JSON.stringify(Object.fromEntries(entries)));
