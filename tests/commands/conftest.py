import pandas as pd
import pytest
from sklearn.datasets import make_classification


@pytest.fixture
def lopsided_table():
    cells, classes = make_classification(400, 5, n_informative=5, n_redundant=0, weights=[0.9], random_state=0)
    return pd.DataFrame(cells).add_prefix("x").assign(outcome=classes)
