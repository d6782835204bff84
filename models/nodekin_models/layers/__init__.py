"""The registry of layers. A new layer needs one module and one entry in `LAYERS`."""

from nodekin_models.layers.contract import Layer, LayerShape
from nodekin_models.layers.gat import Gat
from nodekin_models.layers.gatv2 import GatV2
from nodekin_models.layers.gcn import Gcn, SageGcn
from nodekin_models.layers.gps import Gps
from nodekin_models.layers.graphormer import Graphormer
from nodekin_models.layers.sage import Sage
from nodekin_models.layers.sage_lstm import SageLstm
from nodekin_models.layers.sage_pool import SagePool
from nodekin_models.layers.snapshot import Snapshots
from nodekin_models.layers.tgat import TemporalAttention
from nodekin_models.layers.tgn import Memory

# Each key is both a value of `--model` and a step kind in the manifest.
LAYERS: dict[str, type[Layer]] = {
    "sage": Sage,
    "sage-gcn": SageGcn,
    "sage-pool": SagePool,
    "sage-lstm": SageLstm,
    "gcn": Gcn,
    "gat": Gat,
    "gatv2": GatV2,
    "graphormer": Graphormer,
    "gps": Gps,
}
# The step kinds that temporal models are composed of. They are not values of `--model`.
EVENT_LAYERS: dict[str, type[Layer]] = {
    "memory": Memory,
    "temporal_attention": TemporalAttention,
    "snapshots": Snapshots,
}

__all__ = ["EVENT_LAYERS", "LAYERS", "Layer", "LayerShape"]
