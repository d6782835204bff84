"""The HTML report, and the example scripts that draw figures."""

import base64
import json
import os
import random
import shutil
import subprocess
from collections import Counter
from html.parser import HTMLParser
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import msgspec
import numpy as np
import pytest
from matplotlib.image import imread

from nodekin import Node, Ref
from nodekin_api.report.render import render_page
from nodekin_api.report.samples import Samples, collect_samples
from nodekin_graph.model.directory import Model
from nodekin_graph.model.manifest import TrainingCurves
from nodekin_models.evaluation.result import EvaluationResult, Score
from nodekin_tables.config import EdgeTable, NodeTable, Tables
from tests.support.cli_runner import run_cli, run_cli_checked, run_python
from tests.support.fixtures import ModelFixture, write_csv

EXAMPLES = Path(__file__).parents[2] / "examples"
MARKUP = "<img src=x onerror=\"document.title='ran'\"></td><script>document.title='ran'</script>&amp;"
TYPE_NAME = "<b>$x_{$"


class ParsedPage(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tag_counts = Counter()
        self.text = ""
        self.urls = []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tag_counts[tag] += 1
        self.urls += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


class Report(NamedTuple):
    fixture: ModelFixture
    samples: Samples
    html: str


@pytest.fixture(scope="module")
def markup_report(tmp_path_factory):
    """A report of a graph whose ids, titles and item type all contain HTML."""
    directory = tmp_path_factory.mktemp("markup")
    rng = random.Random(0)
    item_ids = [f"{index}{MARKUP[index % 2 * 46 :][:60]}" for index in range(30)]
    item_rows = [(item_id, f"<i>thing {index} of many</i>") for index, item_id in enumerate(item_ids)]
    purchase_rows = {(f"<u{index % 20}>", rng.choice(item_ids)) for index in range(200)}
    items = NodeTable(write_csv(directory / "items.csv", "id,title", item_rows), TYPE_NAME)
    purchases = EdgeTable(write_csv(directory / "bought.csv", "who,what", purchase_rows), "user", TYPE_NAME)
    fixture = ModelFixture.create(directory, Tables((items,), (purchases,)), model="gat")
    curves = TrainingCurves([[3, 2], [1]], [0.1, None], "NDCG")
    model = Model(fixture.model.directory, msgspec.structs.replace(fixture.model.manifest, curves=curves))
    scenarios = {MARKUP: {"model": {"recall": Score(0.25, 0)}, "EASE": {"recall": Score(0.5, 0.01)}}}
    evaluation = EvaluationResult(model.id, seed_count=1, scenarios=scenarios)
    samples = collect_samples(fixture.model, fixture.graph)
    return Report(fixture, samples, render_page(model, fixture.graph, evaluation, samples))


def test_table_text_is_escaped_and_the_page_is_self_contained(markup_report):
    page = ParsedPage(markup_report.html)
    assert not {"script", "b", "i", "u1"} & set(page.tag_counts)
    first_hit_id = markup_report.samples.examples[0].hits[0].item.id
    assert all(text in page.text for text in (MARKUP, TYPE_NAME, first_hit_id, "<i>thing", "0.500 ±0.010"))
    images = [ElementTree.fromstring(base64.b64decode(url.partition(",")[2])) for url in page.urls]
    assert page.tag_counts["img"] == len(images) == 2
    assert TYPE_NAME in list(images[1].itertext())


@pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not installed")
def test_a_browser_executes_no_table_text(markup_report, tmp_path):
    # The content security policy is removed, so that only the escaping is tested.
    (tmp_path / "page.html").write_text(markup_report.html.replace("Content-Security-Policy", "none"))
    unused_features = ("gpu", "quic", "background-networking", "component-update", "sync")
    options = ["--headless", "--no-first-run", *(f"--disable-{feature}" for feature in unused_features)]
    options += ["--host-resolver-rules=MAP * ~NOTFOUND", f"--user-data-dir={tmp_path}/profile"]
    if os.geteuid() == 0:
        options.append("--no-sandbox")
    command = ["chromium", *options, "--dump-dom", tmp_path / "page.html"]
    dom = subprocess.run(command, capture_output=True, text=True).stdout
    assert "<title>nodekin: gat" in dom
    assert ParsedPage(dom).tag_counts["img"] == 2


def test_causes_and_weights_match_the_server(markup_report, serve):
    fixture = markup_report.fixture
    client = serve(fixture)
    example = next(example for example in markup_report.samples.examples if example.hits[0].causes)
    neighbor_ids = [neighbor.id for neighbor in example.neighbors]
    hit = example.hits[0]
    cause, score_decrease = hit.causes[0]
    nodes = [
        Node(type="user", neighbors=[node_id for node_id in neighbor_ids if node_id != removed_id])
        for removed_id in (None, *neighbor_ids)
    ]
    full_score, *ablated_scores = client.embed(nodes) @ client.embed([Ref(hit.item.id, TYPE_NAME)])[0]
    assert (hit.score, score_decrease) == pytest.approx(
        (full_score, full_score - min(ablated_scores)), abs=1e-3
    )
    assert cause.id == neighbor_ids[np.argmin(ablated_scores)]

    degree_by_id = Counter(fixture.graph.ids.get_ids(fixture.graph.edges[0].targets))
    degrees = [
        degree_by_id[row.neighbor.id] if row.neighbor else len(neighbor_ids) for row in example.weights
    ]
    gcn_weights = (1 + np.array(degrees)) ** -0.5
    assert [row.gcn for row in example.weights] == pytest.approx(gcn_weights / gcn_weights.sum())
    assert [row.mean for row in example.weights] == pytest.approx(
        [neighbor.weight for neighbor in client.explain(nodes[:1])[0].neighbors]
    )


def test_the_command_validates_its_output_file_and_its_evaluation_file(get_fixture, tmp_path):
    fixture = get_fixture("plain", "sage-lstm")
    tables = f"--nodes {fixture.tables.nodes[0].file} --edges {fixture.tables.edges[0].file}"
    command = f"report {fixture.model.directory} {tables}"
    (tmp_path / "report.html").write_text("not a report")
    assert "not an earlier report" in run_cli(command, tmp_path).stderr

    command += " --evaluation scores.json --out a.html"
    evaluation = {"model": fixture.model.id, "labels": {"accuracy": 0.875}}
    incomplete_scores = {"how": "", "seeds": 1, "trials": {"a": {"b": {"recall": {"mean": 1}}}}}
    for invalid_evaluation, message in (
        (evaluation | {"model": "other"}, "another model"),
        ({"model": fixture.model.id} | incomplete_scores, "required field `std`"),
        ({"model": fixture.model.id}, "expected the key `labels`"),
    ):
        (tmp_path / "scores.json").write_text(json.dumps(invalid_evaluation))
        assert message in run_cli(command, tmp_path).stderr
    (tmp_path / "scores.json").write_text(json.dumps(evaluation))
    run_cli_checked(command, tmp_path)
    page = ParsedPage((tmp_path / "a.html").read_text())
    assert all(text in page.text for text in ("0.875", "has no training history", "has no neighbor weights"))


def test_the_example_scripts_write_figures(tmp_path):
    """The input is generated, in the format of Cora's files."""
    rng = np.random.default_rng(0)
    with (tmp_path / "cora.content").open("w") as file:
        for index in range(90):
            has_word = rng.random(24) < 0.2 + 0.5 * (np.arange(24) % 3 == index % 3)
            print(index, *has_word.astype(int), f"Topic_{index % 3}", sep="\t", file=file)
    np.savetxt(tmp_path / "cora.cites", rng.integers(90, size=(400, 2)), "%d", "\t")
    for name, *arguments in (("barbell_encoding",), ("attention_on_cora", tmp_path)):
        result = run_python([EXAMPLES / f"{name}.py", *arguments, tmp_path / "out.png"], tmp_path)
        assert result.returncode == 0, result.stderr
        pixels = imread(tmp_path / "out.png")[..., :3]
        assert (np.ptp(pixels, axis=2) > 0.3).mean() > 0.005  # the fraction of colored pixels
