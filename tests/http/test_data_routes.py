"""The routes `get`, `add_column` and `dump` give what the client gives over gRPC."""

import base64
import json
from collections import defaultdict

from nodekin_server.codec import records
from nodekin_server.rpc import dump_stream


def test_add_column_get_and_dump_equal_the_client(start_shop, tmp_path, monkeypatch):
    monkeypatch.setattr(records, "MAX_PAGE_SIZE", 2)
    monkeypatch.setattr(dump_stream, "CHUNK_BYTES", 1000)
    gateway = start_shop()
    assert gateway.call("add_column", type="item", name="in_stock", kind="number")["position"] == 1
    gateway.call("upsert", nodes=[{"id": "1", "type": "item", "features": {"in_stock": 3}}])
    (record,) = gateway.grpc.get(["1"], "item")
    assert (record.features["in_stock"], len(record.neighbors) > 2) == (3, True)
    expected = record._asdict() | {"neighbors": [neighbor._asdict() for neighbor in record.neighbors]}
    nodes = [1, {"id": "none", "type": "user"}]
    assert gateway.call("get", nodes=nodes, type="item") == {"records": [expected, None]}

    contents = defaultdict(bytes)
    for chunk in map(json.loads, gateway.http.post("/v1/dump", json={}).iter_lines()):
        contents[chunk["name"]] += base64.b64decode(chunk["data"])
    assert gateway.grpc.dump(tmp_path / "dump") == chunk["position"] == 2
    assert contents == {path.name: path.read_bytes() for path in (tmp_path / "dump").iterdir()}


def test_a_stored_neighbor_with_further_neighbors_is_rejected(start_shop):
    served = start_shop()
    neighbor = {"id": "1", "type": "item", "stored": True, "neighbors": ["2"], "relations": "rated"}
    node = {"id": "new", "type": "user", "neighbors": [neighbor], "relations": "rated"}
    for route in ("upsert", "embed"):
        response = served.http.post(f"/v1/{route}", json={"nodes": [node]})
        assert response.status_code == 400
        assert "the stored neighbor '1' has additional neighbors" in response.json()["error"]
    assert served.grpc.get(["new"], "user") == [None]
