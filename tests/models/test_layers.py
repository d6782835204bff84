"""The message-passing layers, in isolation."""

import pytest
import torch

from nodekin_graph.onnx_session import ort
from nodekin_models.layers import LAYERS, LayerShape
from nodekin_models.layers.gat import Gat
from nodekin_models.layers.sage import Sage
from tests.support.pyg_reference import to_pyg_layer


def apply_layer(layer, features, neighbors, weights=None):
    weights = torch.tensor(weights or [[1] * len(neighbors)], dtype=torch.float32)[None]
    h, degrees = torch.tensor([features, *neighbors], dtype=torch.float32), torch.ones(1, 1)
    rows = layer.send(h, degrees)
    return layer.receive(rows[:1], rows[None, 1:], weights, degrees)[0].detach()


def randomize_weights(layer):
    torch.manual_seed(0)
    for parameter in layer.parameters():
        parameter.detach().normal_(std=0.3)
    return layer


class ReceiveModule(torch.nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, self_rows, rows, weights):
        return self.layer.receive(self_rows, rows, weights, None)


@pytest.mark.parametrize("input_width", [6, 40], ids=["equal widths", "narrower output"])
@pytest.mark.parametrize("is_last", [False, True])
def test_a_layer_equals_the_pyg_layer_with_the_same_weights(local_model_name, is_last, input_width):
    # The hidden state of PyG's LSTM aggregator has the width of its input.
    options = {"hidden": input_width} if local_model_name == "sage-lstm" else {}
    layer = randomize_weights(
        LAYERS[local_model_name](LayerShape(input_width, 6, heads=3, last=is_last), **options)
    )
    h, edge_index = torch.randn(4, input_width), torch.tensor([[1, 2, 3, 0, 1], [0, 0, 0, 1, 2]])
    neighbors = torch.tensor([[1, 2, 3], [0, 0, 0], [1, 0, 0], [0, 0, 0]])
    weights = torch.tensor([[1.0, 1, 1], [1, 0, 0], [1, 0, 0], [0, 0, 0]])[:, None]
    rows = layer.send(h, weights.sum(-1))
    actual = layer.receive(rows, rows[neighbors], weights, weights.sum(-1))
    torch.testing.assert_close(actual, to_pyg_layer(layer)(h, edge_index))


@pytest.mark.filterwarnings("ignore")
def test_the_mean_of_2_and_4_is_3_in_torch_and_in_onnx():
    layer = Sage(LayerShape(1, 1))
    with torch.no_grad():
        layer.start_as_blend(self_scale=0, neighbor_scale=1)
    inputs = {
        "self_rows": torch.ones(2, 1),
        "rows": torch.tensor([[[2.0], [4]], [[4], [2]]]),
        "weights": torch.ones(2, 1, 2),
    }
    program = torch.onnx.export(
        ReceiveModule(layer).eval(), tuple(inputs.values()), opset_version=18, verbose=False
    )
    session = ort.InferenceSession(
        program.model_proto.SerializeToString(), providers=["CPUExecutionProvider"]
    )
    assert ReceiveModule(layer)(**inputs).tolist() == [[3], [3]]
    onnx_output = session.run(None, {name: value.numpy() for name, value in inputs.items()})[0]
    assert onnx_output.tolist() == [[3], [3]]


def test_attention_is_correct_for_very_low_scores():
    layer = Gat(LayerShape(2, 2))
    zero_state_dict = {name: torch.zeros_like(value) for name, value in layer.state_dict().items()}
    layer.load_state_dict(
        zero_state_dict | {"maps.weights.0": torch.eye(2), "source": torch.tensor([[1.0, 0]])}
    )
    # After the LeakyReLU the scores are -200 and -201. The padding entry must get weight 0.
    output = apply_layer(layer, [-1000, 1], [[-1005, 0], [0, 50]], [[1, 0]])
    assert output[1].item() == pytest.approx(0.731, abs=1e-3)


@pytest.mark.parametrize("weights", [[[0, 0], [0, 0]], [[1e-30, 0], [0, 1e30]]])
def test_zero_features_and_extreme_weights_give_finite_outputs(local_model_name, weights):
    layer = LAYERS[local_model_name](LayerShape(2, 2, slots=2, weighted=True))
    assert apply_layer(layer, [0, 0], [[0, 0], [0, 0]], weights).isfinite().all()


def test_the_output_depends_on_relative_edge_weights_and_on_relations(local_model_name):
    layer = randomize_weights(LAYERS[local_model_name](LayerShape(4, 4, slots=2, weighted=True)))
    features, rows = [1, 2, 0, 1], [[3, 1, -2, 4], [-3, -1, 2, -4]]
    uniform_output = apply_layer(layer, features, rows, [[1, 1], [0, 0]])
    torch.testing.assert_close(apply_layer(layer, features, rows, [[7, 7], [0, 0]]), uniform_output)
    torch.testing.assert_close(
        apply_layer(layer, features, rows, [[1, 0], [0, 0]]),
        apply_layer(layer, features, rows[:1], [[1], [0]]),
    )
    assert not torch.allclose(
        apply_layer(layer, features, rows, [[1, 9], [0, 0]]),
        apply_layer(layer, features, rows, [[9, 1], [0, 0]]),
    )
    assert not torch.allclose(apply_layer(layer, features, rows, [[1, 0], [0, 1]]), uniform_output)


def test_dropout_applies_only_in_training():
    layer = randomize_weights(Gat(LayerShape(2, 2, dropout=0.5)))
    for is_training in (True, False):
        outputs = {
            tuple(apply_layer(layer.train(is_training), [1, 2], [[3, 1], [0, 5]]).tolist()) for _ in range(9)
        }
        assert (len(outputs) > 1) == is_training
