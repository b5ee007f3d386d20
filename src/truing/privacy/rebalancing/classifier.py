"""The reference classifier: logistic regression, which is quick, has nothing to tune and needs no seed."""

from collections.abc import Mapping

import pandas as pd
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from truing.data.tables.cells import as_numbers, as_text
from truing.privacy.rebalancing.split import Split

_MAX_CATEGORIES = 100
_MAX_ITERATIONS = 2_000


def class_probabilities(
    split: Split, training: pd.DataFrame, test: pd.DataFrame, weights: Mapping[str, float] | None = None
) -> pd.DataFrame:
    """Fits on `training`, real or synthetic, and predicts a probability for each row of `test` and each class."""
    real = split.table.frame
    categorical = [name for name in split.features if real[name].dtype.kind == "O"]
    numeric = [name for name in split.features if name not in categorical]

    def inputs(cells: pd.DataFrame) -> pd.DataFrame:
        return pd.DataFrame(
            {name: (as_text if name in categorical else as_numbers)(cells[name]) for name in split.features}
        )

    encoder = make_column_transformer(
        (make_pipeline(SimpleImputer(add_indicator=True, keep_empty_features=True), StandardScaler()), numeric),
        (OneHotEncoder(handle_unknown="infrequent_if_exist", max_categories=_MAX_CATEGORIES), categorical),
    )
    labels = as_text(training[split.label])
    row_weights = labels.map(weights).to_numpy(dtype=float) if weights else None
    model = LogisticRegression(max_iter=_MAX_ITERATIONS)
    model.fit(encoder.fit_transform(inputs(training)), labels, sample_weight=row_weights)
    probabilities = model.predict_proba(encoder.transform(inputs(test)))
    return pd.DataFrame(probabilities, test.index, model.classes_).reindex(columns=split.classes, fill_value=0.0)
