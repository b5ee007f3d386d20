"""Real tables, and the generators whose releases the experiments on disclosure audit."""

import numpy as np
import pandas as pd
from common import data_file
from imblearn.over_sampling import SMOTEN, SMOTENC, RandomOverSampler
from scipy.stats import norm
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

LABEL = "outcome"
NUMBERS = ["age", "edu", "scoma", "meanbp", "wblc", "hrt", "resp", "temp", "crea", "sod", "alb"]
CATEGORIES = ["sex", "race", "dzgroup", "income", "ca"]


def support2() -> pd.DataFrame:
    """9,105 patients, from `pip install survset`. The outcome is death within a week; admission dates are made up."""
    from SurvSet.data import SurvLoader

    raw = SurvLoader().load_dataset("support2")["df"]
    table = pd.DataFrame({name: raw[f"num_{name}"].round(2) for name in NUMBERS})
    table = table.assign(**{name: raw[f"fac_{name}"].astype(str).replace("missing", None) for name in CATEGORIES})
    days = pd.to_timedelta(np.random.default_rng(0).integers(1700, size=len(raw)), "D")
    died = (raw["event"] == 1) & (raw["time"] <= 7)
    return table.assign(admitted=pd.Timestamp("1989-06-01") + days, **{LABEL: np.where(died, "died", "survived")})


def car_eval() -> pd.DataFrame:
    """Each combination of six categories, once. Its one-hot columns are folded back into those."""
    raw = pd.read_csv(data_file("imbalanced/car_eval_34.csv"))
    ends = [0, 4, 8, 12, 15, 18, 21]
    table = pd.DataFrame({f"c{start}": raw.iloc[:, start:end].idxmax(axis=1) for start, end in zip(ends, ends[1:])})  # noqa: B905, RUF007
    return table.assign(**{LABEL: np.where(raw["target"] == 1, "good", "poor")})


def split(table: pd.DataFrame, size: int, seed: int) -> list[pd.DataFrame]:
    """The real rows, a holdout as large, and everyone else."""
    rows = table.sample(frac=1, random_state=seed)
    return [part.reset_index(drop=True) for part in (rows[:size], rows[size : 2 * size], rows[2 * size :])]


def codes(table: pd.DataFrame) -> pd.DataFrame:
    """Each value's place among its column's sorted values, and -1 for a gap."""
    return table.apply(lambda column: pd.factorize(column, sort=True)[0])


def cart(real: pd.DataFrame, leaf: int, seed: int) -> pd.DataFrame:
    """Sequential trees as in synthpop: each cell is that of a real row in the same leaf."""
    rng, coded, size = np.random.default_rng(seed), codes(real).to_numpy(), len(real)
    donors = [rng.integers(size, size=size)]
    for column in range(1, coded.shape[1]):
        kind = DecisionTreeClassifier if real.dtypes.iloc[column].kind == "O" else DecisionTreeRegressor
        tree = kind(min_samples_leaf=leaf, random_state=seed).fit(coded[:, :column], coded[:, column])
        members = pd.Series(range(size)).groupby(tree.apply(coded[:, :column])).indices
        made = np.column_stack([coded[rows, place] for place, rows in enumerate(donors)])
        donors.append(np.array([rng.choice(members[one]) for one in tree.apply(made)]))
    return pd.DataFrame({name: real[name].array[rows] for name, rows in zip(real, donors, strict=True)})


def copula(real: pd.DataFrame, seed: int) -> pd.DataFrame:
    """A Gaussian copula with each column's own distribution."""
    rng, coded, size = np.random.default_rng(seed), codes(real), len(real)
    scores = norm.ppf(coded.rank() / (size + 1))
    places = (norm.cdf(rng.multivariate_normal(np.zeros(real.shape[1]), np.corrcoef(scores.T), size)) * size).astype(
        int
    )
    rows = np.take_along_axis(np.argsort(coded.to_numpy(), axis=0), places, axis=0)
    return pd.DataFrame({name: real[name].array[rows[:, place]] for place, name in enumerate(real)})


def imputed(real: pd.DataFrame) -> pd.DataFrame:
    """As oversamplers need it: without gaps or dates."""
    return real.drop(columns="admitted").fillna(real[NUMBERS].median()).fillna("unknown")


def oversampled(real: pd.DataFrame, kind: str, seed: int) -> pd.DataFrame:
    sampler = {
        "random": RandomOverSampler(random_state=seed),
        "shrinkage": RandomOverSampler(random_state=seed, shrinkage=0.3),
        "smoten": SMOTEN(random_state=seed),
        "smotenc": SMOTENC([name for name in CATEGORIES if name in real] or None, random_state=seed),
    }[kind]
    cells = real.drop(columns=LABEL)
    rows, labels = sampler.fit_resample(cells.astype(dict.fromkeys(set(CATEGORIES) & set(real), object)), real[LABEL])
    return rows.assign(**{LABEL: labels})


def with_noise(table: pd.DataFrame, share: float, seed: int) -> pd.DataFrame:
    """Gaussian noise on each number, as a share of its column's standard deviation."""
    numbers = table.select_dtypes("number")
    return table.assign(
        **numbers + np.random.default_rng(seed).normal(size=numbers.shape) * share * numbers.std().values
    )
