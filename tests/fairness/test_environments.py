import random

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import truing
from truing import InputError
from truing.fairness import recognition
from truing.fairness.learners import deep
from truing.run.loading import kind_of


class Fields(gymnasium.Env, gymnasium.utils.EzPickle):
    """Three days, each spent on wheat or on saffron, which sells for far more. Half of the time for each is fair."""

    observation_space = spaces.Dict(day=spaces.Discrete(4, start=1), rain=spaces.MultiBinary(1))
    action_space = spaces.Discrete(2, start=5)

    def __init__(self):
        gymnasium.utils.EzPickle.__init__(self)
        self.prices, self.day = np.array([1.0, 50.0]), None

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.day = 1
        return {"rain": np.zeros(1, "int8"), "day": 1}, {}

    def step(self, action):
        self.day += 1
        harvest = self.prices * np.eye(2)[action - 5] * (self.np_random.random() < 0.8)
        return {"rain": np.zeros(1, "int8"), "day": self.day}, harvest, self.day == 4, False, {}


class Dial(gymnasium.Env):
    observation_space = spaces.Box(-np.inf, np.inf, (2,))
    action_space = spaces.Box(0, 4, (1,))

    def reset(self, *, seed=None, options=None):
        return np.zeros(2, "float32"), {}

    def step(self, action):
        return np.zeros(2, "float32"), np.array([action[0], 4 - action[0]]), True, False, {}


SHORT = {"learning_steps": 300, "episodes": 100}


def test_a_learned_mixture_passes_on_fresh_rollouts_and_acts_as_verified(repair, returns):
    env = Fields()
    report = repair(env, out="fair", stakeholders="wheat,saffron", **SHORT)
    before, after = (finding.metrics["quantile"] for finding in report.findings)
    assert (before.verdict, after.verdict, after.n) == ("fail", "pass", 100)
    assert after.value == pytest.approx(0.5, abs=0.06)
    assert env.day is None

    mixture, total = truing.load("fair"), np.zeros(2)
    for episode in range(600):
        mixture.reset(episode)
        observation, is_over = env.reset(seed=episode + 1000)[0], False
        while not is_over:
            observation, reward, is_over, *_ = env.step(mixture.act(observation))
            total += reward / 600
    assert total == pytest.approx(returns(report), rel=0.15)
    with pytest.raises(InputError, match="was given in Python"):
        truing.audit("fair")


def test_an_environment_by_its_id(cli):
    options = ["--env-options", '{"depth": 5}', "--learning-steps", 1500, "--episodes", 30]
    assert cli("repair", "fair-policy", "fruit-tree-v0", "--out", "fair", "--max-learner-calls", 6, *options)[0] == 0
    verified = truing.render("fair", "json")
    (finding,) = truing.audit("fair", quiet=True).findings
    assert f'"value": {finding.metrics["quantile"].value}' in verified


def test_a_change_to_a_live_environment_counts():
    env = Fields()
    first = truing.load(env).fingerprint()
    assert truing.load(Fields()).fingerprint() == first
    env.prices[0] = 2
    assert truing.load(env).fingerprint() != first


def test_an_id_is_not_confused_with_a_hub_id(monkeypatch, tmp_path):
    hub = ["albert-base-v2", "org/fruit-tree-v0", "bigscience/T0", "gpt2", "stable-diffusion-v1"]
    assert "environment" not in {kind_of(name).name for name in hub}
    assert kind_of("deep-sea-treasure-v0").name == "environment"
    (tmp_path / "fishwood-v0").mkdir()
    assert kind_of("fishwood-v0").name == "language-model"
    for module in (recognition, truing.core.extras):
        monkeypatch.setattr(module, "find_spec", lambda _: None)
    with pytest.raises(InputError, match=r"\[rl\]"):
        truing.load("fruit-tree-v0")


@pytest.mark.parametrize(
    ("subject", "options", "message"),
    [
        ("deep-sea-tresure-v0", {}, "Did you mean deep-sea-treasure-v0"),
        ("CartPole-v1", {}, "1 reward a step"),
        ("fruit-tree-v0", {"env_options": {"height": 5}}, "Cannot make fruit-tree-v0"),
        (Fields(), {"learner": "policy-iteration"}, "needs transitions"),
        (Fields(), {"algorithm": "sac"}, "cannot learn the discrete actions"),
        (Fields(), {"policy": lambda _: 0}, "chose the action 0"),
        (Fields(), {"policy": [5, 6]}, "cannot act"),
        (Dial(), {"learner": "q-learning"}, "needs discrete"),
    ],
)
def test_what_does_not_fit_an_environment_is_refused(subject, options, message, check):
    with pytest.raises(InputError, match=message):
        check(subject, **options)


def test_a_stakeholder_for_whom_nothing_was_learned_prevents_a_pass(check):
    env = gymnasium.wrappers.TransformReward(Fields(), lambda harvest: np.append(harvest / [1, 50], 0))
    finding = check(env, policy="random", **SHORT)
    assert finding.verdict == "inconclusive"
    assert "nothing that serves stakeholder 2" in finding.summary


def test_a_nan_reward_is_named(check):
    env = Fields()
    env.prices[1] = np.nan
    with pytest.raises(InputError, match=r"step 1 of an episode.*reward\[1\] is NaN"):
        check(env)


@pytest.mark.usefixtures("every_sample")
def test_stable_baselines3_learns_a_mixture_that_acts_in_a_box(repair):
    state = random.getstate()
    report = repair(Dial(), out="fair", learning_steps=300, episodes=30, max_learner_calls=0, policy="random")
    assert "ppo of stable-baselines3" in report.artefact.summary
    assert report.finding("quantile-fairness").metrics["quantile"].value == pytest.approx(0.5, abs=0.01)
    assert Dial.action_space.contains(truing.load("fair").act(np.zeros(2)))
    assert random.getstate() == state


@pytest.mark.parametrize(("env", "algorithm"), [(Fields, "ppo"), (Fields, "dqn"), (Dial, "ppo"), (Dial, "sac")])
def test_an_exported_network_acts_as_its_model_does(env, algorithm):
    subject = truing.load(env())
    encoder = deep.build_encoder(subject.observations)
    model = deep.build_model(deep.ScalarisedEnv(subject, encoder, np.ones(2)), algorithm, 0.9, 100, 0)
    for weight in model.policy.parameters():
        weight.data.normal_(std=0.2)
    network, first = deep.export_policy(model, encoder, subject), 5 * subject.actions.is_discrete
    env.observation_space.seed(0)
    for observation in (env.observation_space.sample() for _ in range(12)):
        expected = first + model.predict(encoder(observation), deterministic=True)[0]
        assert network.act(observation) == pytest.approx(expected, abs=1e-4)
