import copy
import json
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest
import torch
from release.test_stored_files import assert_holds

import bayes_cl as bcl
from bayes_cl.cli import main
from bayes_cl.experiments import presets
from bayes_cl.experiments.comparison import Comparison
from bayes_cl.experiments.presets import PRESETS, Claim, Preset, banking, encoder
from bayes_cl.experiments.presets.preset import varied

SEARCHES = Path(presets.__file__).with_name("searches")


@pytest.fixture
def tiny_banking(tmp_path_factory, monkeypatch):
    """A random encoder, and 22 intents with a word each, in the folder that is read by default."""
    transformers = pytest.importorskip("transformers")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *(f"w{index}" for index in range(22))]
    tokenizer = transformers.BertTokenizer({word: place for place, word in enumerate(words)})
    sizes = {"hidden_size": 24, "num_hidden_layers": 2, "intermediate_size": 16}
    bert = transformers.BertModel(transformers.BertConfig(vocab_size=27, **sizes)).eval()
    monkeypatch.setattr(encoder, "load", lambda: (tokenizer, copy.deepcopy(bert)))
    monkeypatch.chdir(tmp_path_factory.mktemp("banking77"))
    rows = "".join(f"w{index},intent {index}\n" for index in range(22))
    for part in ("train", "test"):
        Path(f"{part}.csv").write_text("text,category\n" + 3 * rows)
    yield
    banking._encoded.cache_clear()


@pytest.mark.parametrize("name", PRESETS)
def test_each_preset_is_a_valid_comparison_and_its_claims_have_rows(name, monkeypatch, request):
    if name == "banking77":
        request.getfixturevalue("tiny_banking")
    images = torch.rand(40, 784), torch.arange(40) % 10
    monkeypatch.setattr("bayes_cl.data.images._load", lambda *place: (images, images))
    for part in (PRESETS[name], *PRESETS[name].beside):
        stream = part.stream("." if "notmnist" in name else None)  # it cannot be downloaded
        assert set(part.published) <= set(Comparison(stream, part.arms, part.model).arms)
        if part.rivals:
            arms = Comparison(stream, part.search(part.rivals).arms, part.model).config["arms"]
            assert len({str(arm) for arm in arms.values()}) == len(arms) > len(part.rivals)


def test_banking77_runs_whole_on_a_tiny_encoder(tiny_banking, tmp_path):
    found = bcl.reproduce("banking77", only=["owm-plain", "lora-finetune"], seeds=1, out=tmp_path)
    table = found.table().set_index("scheme")
    assert [part.results.scenario for part in found.parts] == ["class", "task"]
    assert float(table.loc["owm-plain", "ours %"]) > 50  # chance is 1 in 22
    assert table["forgetting %"].map(lambda cell: cell == "–").tolist() == [True, False]
    assert bcl.Results.load(tmp_path / "task").schemes == ["lora-finetune"]


def test_the_encoders_cut_layer_gives_its_embeddings(tiny_banking):
    encoded = encoder.encode(["w1 w2 w3", "w4", "w5 w1"])
    pooled = encoder.AdaptedLayer().eval()(encoded.states.float())
    # The states are kept in half precision.
    torch.testing.assert_close(
        pooled / pooled.norm(dim=1)[:, None], encoded.embeddings, rtol=0, atol=2e-3
    )


def test_banking77_says_where_it_looked(tmp_path):
    with pytest.raises(bcl.InputError, match=r"train\.csv.*--data-dir"):
        bcl.reproduce("banking77", data_dir=tmp_path)


def test_a_context_lets_one_output_answer_all_the_questions(monkeypatch):
    monkeypatch.setattr("bayes_cl.experiments.presets.context._UNITS", 600)
    found = bcl.reproduce("owm-context", only=["context", "no-context"], seeds=1)
    accuracy = found.results.summary()["accuracy"]
    assert accuracy["context"] > 0.85 > 0.7 > accuracy["no-context"]


def test_the_command_prints_ours_beside_the_published_and_resumes(tmp_path, monkeypatch, capsys):
    claims = {"owm": (Claim(91.5, "one paper"), Claim(92, "another", checked=True))}
    arms = {"owm": bcl.OWM(), "never run": bcl.SMC()}
    preset = Preset(
        "Digits.", lambda folder: bcl.data.split_digits("class"), bcl.Network(()), arms, claims
    )
    monkeypatch.setitem(PRESETS, "digits", preset)
    command = [
        "reproduce",
        "digits",
        "--only",
        "owm",
        "--seeds",
        "2",
        "--workers",
        "1",
        "--out",
        str(tmp_path),
    ]
    assert main(command) == 0
    printed, accuracy = (
        capsys.readouterr().out,
        bcl.Results.load(tmp_path).summary().loc["owm", "accuracy"],
    )
    for part in (
        f"{100 * accuracy:.2f} ±",
        "91.5* (one paper); 92 (another)",
        "not checked",
        "torch ",
    ):
        assert part in printed

    monkeypatch.setattr(bcl.Learner, "update", None)  # nothing is left to learn
    assert main(command) == 0
    assert capsys.readouterr().out == printed
    monkeypatch.setitem(PRESETS, "digits", replace(preset, arms={"owm": bcl.OWM(alpha=2.0)}))
    assert main(command) == 1


def test_a_search_scores_a_row_and_its_rivals_on_validation_rows(tmp_path, monkeypatch, capsys):
    stream, network, scheme = bcl.data.split_digits("class"), bcl.Network(()), bcl.OWM(alpha=1.0)
    preset = Preset(
        "Digits.",
        lambda folder: stream,
        network,
        {"owm": scheme, "untuned": bcl.SMC()},
        {"owm": (Claim(91.5, "one paper"),)},
        rivals={"owm": varied(scheme, alpha=[1e4])},
    )
    monkeypatch.setitem(PRESETS, "digits", preset)
    monkeypatch.chdir(tmp_path)
    assert main(["reproduce", "digits", "--search", "--seeds", "1", "--workers", "1"]) == 0
    assert "validation rows" in (printed := capsys.readouterr().out) and "91.5*" not in printed
    found = bcl.Results.load("results/search-digits").summary()["accuracy"]
    by_hand = bcl.compare(
        stream, [scheme, bcl.OWM(alpha=1e4)], model=network, seeds=1, validation=0.1
    )
    assert found.index.tolist() == ["owm", "owm, alpha=10000.0"]
    kept = pd.read_csv("results/search-digits/search.csv")
    assert kept["accuracy"].tolist() == pytest.approx(found.tolist())
    assert [json.loads(text)["scheme"]["alpha"] for text in kept["settings"]] == [1, 1e4]
    assert found.tolist() == by_hand.summary()["accuracy"].tolist()

    with pytest.raises(bcl.InputError, match="unknown tuned row 'untuned'"):
        bcl.reproduce("digits", only=["untuned"], search=True)
    with pytest.raises(bcl.InputError, match="nothing to search"):
        bcl.reproduce("scenario-task", search=True)


@pytest.mark.parametrize("name", [name for name, preset in PRESETS.items() if preset.rivals])
def test_the_kept_scores_are_of_the_present_settings_and_each_row_is_its_winner(name):
    preset, scores = PRESETS[name], pd.read_csv(SEARCHES / f"{name}.csv", index_col="scheme")
    settings = preset.search(preset.rivals).settings()
    assert scores.index.tolist() == list(settings)
    for row, now in settings.items():
        assert_holds(json.loads(now), json.loads(scores.loc[row, "settings"]), 0, row)
    for row in preset.rivals:
        assert scores.loc[preset.search([row]).rows, preset.metric].idxmax(skipna=False) == row


def test_names_are_listed_and_near_ones_suggested(capsys):
    assert main(["reproduce"]) == 0
    assert set(PRESETS) <= set(capsys.readouterr().out.splitlines())
    assert main(["reproduce", "split-minst"]) == 1
    assert "did you mean split-mnist" in capsys.readouterr().err


@pytest.mark.filterwarnings("ignore::bayes_cl.errors.InferenceWarning")
def test_a_pruning_experiment_counts_the_units_that_a_learner_by_hand_has(tmp_path, monkeypatch):
    stream, network = bcl.data.split_digits()[:2], bcl.Network((12,))
    scheme = bcl.VCL(start="fresh", lr=0.05, scale_lr=0.05, epochs=150)
    small = replace(
        PRESETS["pruning-split"], stream=lambda folder: stream, model=network, arms={"vcl": scheme}
    )
    monkeypatch.setitem(PRESETS, "small", small)
    learner, history = bcl.Learner(network.build(stream), scheme), []
    for task in stream:
        learner.update(task.x, task.y, head=task.head)
        history.append(learner.snapshot())
    by_hand = bcl.pruning(history, stream)

    [row] = bcl.reproduce("small", seeds=1).units.to_dict("records")
    assert row["recruited by each task"].split() == list(map(str, by_hand.counts()["recruited"]))
    first, second = (
        set(by_hand.units.query(f"used and after_task == {task}")["unit"]) for task in (0, 1)
    )
    assert row["used"] == f"{len(first)} {len(second)}"
    assert row["first used"] == f"{len(first)} {len(second - first)}"
    assert 0 < row["active"] == len(by_hand.active()) < 12

    bcl.reproduce("small", seeds=1, out=tmp_path)
    monkeypatch.setattr(bcl.Learner, "update", None)  # nothing is left to learn
    assert bcl.reproduce("small", seeds=1, out=tmp_path).units.to_dict("records") == [row]
    assert (tmp_path / "pruning" / "vcl-seed0" / "report.html").exists()


@pytest.mark.filterwarnings("ignore::bayes_cl.errors.InferenceWarning")
def test_a_pruning_run_with_a_coreset_is_also_measured_before_its_refinement(tmp_path, monkeypatch):
    stream, network = bcl.data.split_digits()[:2], bcl.Network((12,))
    scheme = bcl.VCL(start="fresh", lr=0.05, scale_lr=0.05, epochs=50)
    arm = bcl.Arm(scheme, bcl.coresets.Random(20, scheme=replace(scheme, start="previous")))
    small = replace(
        PRESETS["pruning-split"], stream=lambda folder: stream, model=network, arms={"kept": arm}
    )
    monkeypatch.setitem(PRESETS, "small", small)
    learner = bcl.Learner(network.build(stream), arm.scheme, arm.coreset)
    for task in stream:
        learner.update(task.x, task.y, head=task.head)

    found = bcl.reproduce("small", seeds=1, out=tmp_path)
    assert found.units["scheme"].tolist() == ["kept", "kept-unrefined"]
    for name, posterior in [("kept", learner.posterior), ("kept-unrefined", learner.carried)]:
        units = pd.read_csv(tmp_path / "pruning" / f"{name}-seed0" / "units.csv")
        squares, variances = (
            part["body.0.weight"].sum(1) + part["body.0.bias"]
            for part in ({k: v**2 for k, v in posterior.mean.items()}, posterior.variance)
        )
        expected = (squares / variances).sqrt().tolist()
        assert units.query("after_task == 1")["snr"].tolist() == pytest.approx(expected, rel=1e-4)
