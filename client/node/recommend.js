// Prints the embedding and the recommendations of an unseen node.
// Usage: node recommend.js QUERY_TYPE HIT_TYPE NEIGHBOR_ID...
import { join } from "node:path";
import { promisify } from "node:util";
import grpc from "@grpc/grpc-js";
import loader from "@grpc/proto-loader";

const proto = loader.loadSync(join(import.meta.dirname, "../../protos/nodekin_protos/nodekin.proto"));
const { Nodekin } = grpc.loadPackageDefinition(proto).nodekin.v1;
const { NODEKIN_ADDRESS: address = "127.0.0.1:50051", NODEKIN_API_KEY: apiKey } = process.env;

// For a remote server, use grpc.credentials.createSsl() and omit the proxy option.
const client = new Nodekin(address, grpc.credentials.createInsecure(), { "grpc.enable_http_proxy": 0 });
const metadata = new grpc.Metadata();
if (apiKey) metadata.set("authorization", `Bearer ${apiKey}`);
const sendRequest = (method, request) =>
  promisify(client[method]).call(client, request, metadata, { deadline: Date.now() + 10_000 });

const [queryType, hitType, ...neighborIds] = process.argv.slice(2);
try {
  const nodes = { types: [queryType], neighbors: { ids: neighborIds } };
  const { data } = (await sendRequest("Embed", { nodes })).embeddings;
  const embedding = Array.from({ length: data.length / 4 }, (_, index) => data.readFloatLE(4 * index));
  const reply = await sendRequest("Recommend", { nodes, type: hitType, k: 10 });
  const hits = (reply.ids ?? []).map((id, index) => ({ id, score: reply.scores[index] }));
  console.log(JSON.stringify({ hits, embedding }));
} catch (error) {
  console.error(error.message);
  process.exitCode = 1;
} finally {
  client.close();
}
