import shutil
import sys
from itertools import islice

import numpy as np
import pytest
import torch

from simbridge import InputError, evaluate
from simbridge.policies import ScriptedExpert, loaders
from simbridge.policies.loaders import open_policy
from simbridge.policies.names import name_policies
from simbridge.policies.protocol import ActionUnits, Fingerprint, Policy, PolicyLoader, PolicySpec
from simbridge.policies.runner import PolicyRunner
from tests.released.samples import SAMPLES

MODULE = """
def still(observation):
    return [0] * 7

class Rising:
    def __call__(self, observation):
        return [0, 0, 1, 0, 0, 0, 0]

def make():
    return Rising()

def needy(observation, memory):
    return memory

GAIN = 3
"""


@pytest.fixture
def own_folder(tmp_path, monkeypatch):
    """The current folder, with a module of policies and two that cannot be imported."""
    (tmp_path / "mine.py").write_text(MODULE)
    (tmp_path / "broken.py").write_text("import absent_library\n")
    (tmp_path / "json.py").write_text(MODULE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    yield tmp_path
    sys.modules.pop("mine", None)


@pytest.fixture
def env(bare_scene, open_env):
    env = open_env(bare_scene, "reach")
    env.reset(seed=0)
    return env


def first_actions(env, policy, count=1, seed=0):
    return np.array(list(islice(PolicyRunner("mine", policy).iterate_actions(env, seed), count)))


@pytest.mark.parametrize(
    ("name", "rise"), [("mine:still", 0), ("mine:Rising", 1), ("mine:make", 1), ("./mine.py:still", 0)]
)
def test_a_name_finds_a_function_a_class_or_a_factory(own_folder, name, rise):
    assert open_policy(name)({})[2] == rise


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("exprt", "Did you mean 'expert'.*random, .*module:function"),
        ("absent:still", "there is no module 'absent'"),
        (".mine:still", "there is no module"),
        ("absent.py:still", r"absent\.py is not a file"),
        ("mine:stil", "Did you mean 'mine:still'"),
        ("mine:GAIN", "cannot be called with an observation alone"),
        ("mine:needy", "cannot be called with an observation alone"),
        ("broken:still", r"absent_library.*broken\.py, line 1"),
        ("json.py:still", "hidden by another module"),
    ],
)
def test_a_name_that_finds_no_policy_is_refused(own_folder, name, message):
    with pytest.raises(InputError, match=message):
        open_policy(name)


def test_policies_are_named_after_their_source_and_names_must_differ():
    assert list(name_policies(["expert", first_actions])) == ["expert", "first_actions"]
    assert name_policies("random") == {"random": "random"}
    for policies, message in [([], "no policy"), (["random"] * 2, "2 policies"), ({" ": "random"}, "empty")]:
        with pytest.raises(InputError, match=message):
            name_policies(policies)


def test_a_chunk_is_executed_to_its_end_before_the_policy_looks_again(bare_scene):
    class Chunked:
        observations = ("state",)

        def reset(self, seed, instruction):
            self.told, self.seen = (seed, instruction), []

        def __call__(self, observation):
            self.seen.append(sorted(observation))
            return torch.linspace(0, 0.024, 25, requires_grad=True)[:, None].expand(25, 7)

    policy = Chunked()
    (episode,) = evaluate(bare_scene, "reach", policy, episodes=1, horizon=4).episodes
    assert policy.told == (episode.trial.seed, "move the gripper to the green ball")
    assert policy.seen == [["gripper", "joint_positions", "state", "tool_pose"]] * 3
    assert episode.actions[:, 0] == pytest.approx(np.arange(60) % 25 / 1000, abs=1e-6)


@pytest.mark.parametrize(
    ("returned", "message"),
    [
        (np.zeros(8), r"shape \(8,\)"),
        (np.zeros((0, 7)), r"shape \(0, 7\)"),
        ([np.inf] * 7, "NaN"),
        (None, "None"),
    ],
)
def test_a_malformed_action_is_refused_with_the_policys_name(env, returned, message):
    with pytest.raises(InputError, match=f"policy 'mine'.*{message}"):
        first_actions(env, lambda observation: returned)


def test_an_undeclared_observation_is_withheld_and_the_refusal_says_how_to_declare_it(env):
    with pytest.raises(InputError, match=r"observations = \['state'\]"):
        first_actions(env, lambda observation: observation["state"][:7])


@pytest.mark.parametrize(
    ("attribute", "value", "message"),
    [
        ("observations", ["rgb_top"], "Unknown observation 'rgb_top'"),
        ("action_space", "torque", "Unknown action space.*tool_delta"),
        ("control_rate", "fast", "control rate is 'fast'"),
        ("reset", lambda: None, r"\(seed, instruction\)"),
    ],
)
def test_a_declaration_that_cannot_be_met_is_refused(env, attribute, value, message):
    def policy(observation):
        return np.zeros(7)

    setattr(policy, attribute, value)
    with pytest.raises(InputError, match=message):
        first_actions(env, policy)


def test_random_actions_fill_their_range_and_depend_on_the_seed_alone(env):
    actions = first_actions(env, "random", count=100, seed=5)
    assert (actions.min(axis=0) < -0.8).all() and (actions.max(axis=0) > 0.8).all()
    assert np.array_equal(actions, first_actions(env, "random", count=100, seed=5))
    assert not np.array_equal(actions, first_actions(env, "random", count=100, seed=6))


@pytest.mark.slow
def test_an_experts_faults_show_in_its_results(bare_scene):
    policies = {
        "blind": ScriptedExpert(aim_error=0.2),
        "shaky": ScriptedExpert(action_noise=2),
        "expert": "expert",
    }
    rows = evaluate(bare_scene, "reach", policies, episodes=2, seed=1000, horizon=4).rows()
    assert {row["policy"]: row["successes"] for row in rows} == {"expert": 2, "shaky": 0, "blind": 0}
    with pytest.raises(InputError, match="aim_error is -1"):
        ScriptedExpert(aim_error=-1)


def test_a_new_source_needs_only_a_row_in_the_table(bare_scene, monkeypatch):
    class Percent(ActionUnits):
        def convert_actions(self, actions):
            return actions / 100

    class Constant(Policy):
        spec = PolicySpec(control_rate=5, units=Percent())

        def __init__(self, source):
            self.value = float(source.removeprefix("constant:"))

        def __call__(self, observation):
            return np.full(7, self.value)

    row = PolicyLoader(
        ("constant:N",),
        lambda source: source.startswith("constant:"),
        Constant,
        lambda s: Fingerprint(s, True),
    )
    monkeypatch.setattr(loaders, "LOADERS", (*loaders.LOADERS[:-1], row, loaders.LOADERS[-1]))
    (episode,) = evaluate(bare_scene, "reach", "constant:25", episodes=1, horizon=1).episodes
    assert np.array_equal(episode.actions, np.full((5, 7), 0.25))
    with pytest.raises(InputError, match="constant:N"):
        open_policy("constant")


def test_only_built_in_and_trained_policies_run_without_isolation(tmp_path):
    sources = ["expert", tmp_path, "mine:still", "ws://127.0.0.1:1", "unknown", first_actions]
    assert [loaders.needs_isolation(source) for source in sources] == [False, False, True, True, True, True]


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_policy_that_is_bundled_for_another_machine_keeps_its_fingerprint(own_folder):
    torch.jit.script(torch.nn.Identity()).save(own_folder / "model.pt")
    for source in ("./mine.py:still", "model.pt?trust_code=true&control_rate=5", SAMPLES / "policy"):
        here = PolicyRunner("mine", source)
        sent, bundle = here.loader.bundle(here.source)
        if bundle is not None:
            node = own_folder / bundle.label
            node.mkdir()
            for name in bundle.names:
                shutil.copy(bundle.folder / name, node)
            sent = f"{node}/{sent}"
        there = PolicyRunner("mine", sent)
        assert (there.fingerprint, there.interface) == (here.fingerprint, here.interface)
