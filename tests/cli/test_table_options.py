"""The options for edge tables, from training to export."""

import numpy as np
import pandas

from tests.support.cli_runner import run_cli, run_cli_checked

OPTIONS = "--source-column CustomerID --target-column orders.csv=StockCode --skip-incomplete"
WEIGHTS = "--weight Quantity --min-weight 1 --aggregate sum"


def test_build_and_export_read_the_table_options_from_the_model(tmp_path):
    rng = np.random.default_rng(0)
    orders = pandas.DataFrame(
        {
            "InvoiceNo": 536_365 + np.arange(200) // 3,
            "StockCode": rng.choice([f"85{index}A" for index in range(20)], 200),
            "Quantity": rng.integers(-2, 9, 200),
            "CustomerID": np.where(np.arange(200) % 4, rng.integers(17_850, 17_870, 200), np.nan),
        }
    )
    orders.to_csv(tmp_path / "orders.csv", index=False)
    edge_options = "--edges customer:item=orders.csv"
    run_cli_checked(f"inspect {edge_options} {OPTIONS} {WEIGHTS} --write-config tables.toml", tmp_path)
    run_cli_checked(
        "train --config tables.toml --dim 8 --layers 1 --epochs 0 --no-compare --out model", tmp_path
    )
    for command in ("build model --out store", "export model --type customer --out customers.parquet"):
        result = run_cli(f"{command} {edge_options}", tmp_path)
        assert result.returncode == 0, result.stderr
        assert "orders.csv: skipped 50 rows" in result.stderr
    expected_ids = orders["CustomerID"].dropna().astype(int).astype(str)
    assert set(pandas.read_parquet(tmp_path / "customers.parquet")["id"]) == set(expected_ids)
