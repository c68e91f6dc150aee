"""Modules as they come: several inputs, dicts, and outputs that hold logits."""

import pytest
import torch
from known import learn
from modules import Lambda, Pooled, tokens
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader

import bayes_cl as bcl
from bayes_cl.models.networks.likelihoods import Categorical

pytestmark = pytest.mark.filterwarnings("ignore::bayes_cl.InferenceWarning")


class Masked(Pooled):
    def forward(self, ids, mask):
        return super().forward(ids, mask)


def test_every_way_to_give_several_inputs_gives_one_posterior():
    net = Masked().double()
    ids, y = tokens()
    mask = ids > 0
    items = [
        {"mask": one > 0, "ids": one, "label": label} for one, label in zip(ids, y, strict=True)
    ]
    features = net.features(ids).detach()
    expected = learn(bcl.from_module(net.out, Categorical()), bcl.Laplace(), [(features, y)])
    for task in [
        ({"mask": mask, "ids": ids}, y),
        ({"labels": y, "ids": ids, "mask": mask},),
        ((ids, mask), y),
        (DataLoader(items, 5),),
    ]:
        learner = learn(bcl.from_module(net, Categorical(), select="last"), bcl.Laplace(), [task])
        assert_close(learner.predict(ids=ids, mask=mask).probs, expected.predict(features).probs)
    with pytest.raises(bcl.InputError, match="mask is missing"):
        learner.predict(ids)
    with pytest.raises(bcl.InputError, match="did you mean mask"):
        learner.predict(ids, masks=mask)


def test_a_module_with_several_inputs_is_exported():
    ids, y = tokens()
    task = ({"ids": ids, "mask": ids > 0}, y)
    model = bcl.from_module(Masked().double(), Categorical(), select="last")
    learner = learn(model, bcl.Laplace(), [task])
    exported = learner.to_arviz(*task, draws=20)
    assert exported.posterior_predictive["y"].shape[-1] == len(y)
    assert (exported.observed_data["y"].values == y.numpy()).all()


def test_outputs_without_logits_are_refused_by_name():
    net = nn.Sequential(nn.Linear(3, 2), Lambda(lambda z: {"hidden": z}))
    with pytest.raises(bcl.InputError, match="returns a dict with hidden"):
        learn(bcl.from_module(net, Categorical()), bcl.VCL(), [(torch.randn(4, 3), [0, 1, 0, 1])])


def bert(kind="BertForSequenceClassification", **options):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "intermediate_size": 16}
    config = transformers.BertConfig(
        vocab_size=30, num_attention_heads=2, initializer_range=0.3, **sizes, **options
    )
    return getattr(transformers, kind)(config)


def lora_bert():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(task_type="SEQ_CLS", r=2, target_modules=["query", "value"])
    return peft.get_peft_model(bert(), config)


def encoded(rows=12, length=6, seed=0):
    ids, y = tokens(rows, length, seed)
    return {"input_ids": ids, "attention_mask": (ids > 0).long()}, y


@pytest.mark.parametrize(
    "scheme",
    [
        bcl.VCL(epochs=3),
        bcl.VCL(epochs=3, reference=True),
        bcl.Laplace(epochs=3),
        bcl.OWM(epochs=3),
        bcl.Joint(epochs=3),
    ],
)
def test_lora_adapters_learn_from_tasks_of_differing_length(scheme, tmp_path):
    net = lora_bert()
    model = bcl.from_module(net, Categorical(), prior_mean="weights")
    tasks = [encoded(), encoded(length=9, seed=1)]
    learner = learn(model, scheme, tasks, coreset=bcl.coresets.Random(3))
    anatomy = model.anatomy([learner.template()])
    assert len(anatomy.layers) == 5 and anatomy.hidden_layers and not anatomy.other_sites
    assert all(value.any() for value in learner.posterior.mean.values())
    inputs = tasks[0][0]
    probs = learner.predict(**inputs, draws=4).probs
    longer = {name: nn.functional.pad(values, (0, 5)) for name, values in inputs.items()}
    assert_close(learner.predict(longer, draws=4).probs, probs)
    learner.save(tmp_path / "saved")
    again = bcl.from_module(net, Categorical(), prior_mean="weights")
    assert_close(bcl.Learner.load(tmp_path / "saved", again).predict(inputs, draws=4).probs, probs)


def test_the_outputs_at_the_mean_are_the_models_own_logits():
    net = bert().eval()
    inputs, y = encoded()
    learner = learn(
        bcl.from_module(net, Categorical(), select="last"), bcl.Laplace(), [(inputs, y)]
    )
    net.load_state_dict(learner.posterior.mean, strict=False)
    assert list(learner.posterior.mean) == ["classifier.weight", "classifier.bias"]
    assert_close(learner.predict(inputs, method="mean").probs, net(**inputs).logits.softmax(1))


def test_a_misspelt_input_that_the_model_would_swallow_is_refused():
    inputs, y = encoded()
    learner = bcl.Learner(bcl.from_module(bert(), Categorical()), bcl.VCL())
    with pytest.raises(bcl.InputError, match="does not use the input 'atention_mask'"):
        learner.update(input_ids=inputs["input_ids"], atention_mask=inputs["attention_mask"], y=y)


def test_a_tagger_takes_tasks_of_any_length_even_as_many_tokens_as_classes():
    model = bcl.from_module(
        bert("BertForTokenClassification", num_labels=3), Categorical(), select="last"
    )
    tasks = [encoded(length=length)[0] for length in (3, 1, 6)]
    labels = [(one["input_ids"] % 3).where(one["input_ids"] > 0, -100) for one in tasks]
    learner = learn(model, bcl.Joint(), zip(tasks, labels, strict=True))
    [kept] = learner._state.past.rows
    assert (kept.y != -100).sum() == sum((y != -100).sum() for y in labels)
    assert learner.predict(tasks[0]).probs.shape == (12, 3, 3)


@pytest.mark.parametrize("heads", [False, True])
def test_an_encoder_gets_its_inputs_by_name_inside_a_sequential(heads):
    body = nn.Sequential(bert("BertModel"), Lambda(lambda result: result.pooler_output))
    net = nn.Sequential(body, bcl.GrowingLinear(8))
    net = bcl.MultiHead(body, lambda: bcl.GrowingLinear(8)) if heads else net
    inputs, y = encoded()
    learner = bcl.Learner(bcl.from_module(net, Categorical(), select="last"), bcl.OWM())
    learner.update(inputs, ["no" if label else "yes" for label in y], head="a" if heads else None)
    assert learner.predict(inputs, head="a" if heads else None).classes == ["no", "yes"]


class Gated(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, values, gate):
        return self.net(values * gate)


def test_pruning_takes_several_inputs_as_it_takes_their_product():
    net = nn.Sequential(nn.Linear(3, 6), nn.ReLU(), nn.Linear(6, 2))
    values, gate = torch.randn(2, 80, 3)
    y = (values[:, 0] * gate[:, 0] > 0).long()
    found = []
    for module, x in (net, values * gate), (Gated(net), {"gate": gate, "values": values}):
        learner = learn(bcl.from_module(module, Categorical()), bcl.Laplace(), [(x, y)])
        found.append(bcl.pruning(learner, [(x, y)]))
    assert_close(*(one.removal.to_numpy() for one in found), atol=1e-4, rtol=0)
    assert_close(*(one.units["contribution"].to_numpy() for one in found), atol=1e-4, rtol=0)
    assert_close(found[0].module()(values * gate), found[1].module()(values, gate))
