import csv
import json

import filelock
import pytest
from typer.testing import CliRunner

import keras_condnets as kc
from keras_condnets.training import Recipe
from keras_condnets.tuning import HyperModel, tune
from keras_condnets_cli.main import app

PLAIN = {"neighborhood": 0, "conditioning": "none"}


def search(recipe, out, trials=None, overwrite=False, **table):
    return tune({**recipe, "search": table}, out, trials=trials, overwrite=overwrite, verbose=False)


@pytest.mark.parametrize("algorithm", ["random", "bayesian"])
def test_every_setting_that_has_an_effect_is_tried_once_and_plain_first(tiny, tmp_path, scripted, algorithm):
    table = {"neighborhood": 5, "parallel": [True, False], "conditioning": "cgn", "alpha": [0, 0.3], "groups": 2}
    board = search(tiny, tmp_path, 99, algorithm=algorithm, **table)
    streams = [{"neighborhood": 0}, *({"neighborhood": 5, "parallel": parallel} for parallel in (True, False))]
    kinds = [{"conditioning": "none"}, *({"conditioning": "cgn", "alpha": alpha, "groups": 2} for alpha in (0, 0.3))]
    tried = [values for values, _ in scripted]
    assert tried[0] == PLAIN
    assert len(tried) == 9
    assert all(stream | kind in tried for stream in streams for kind in kinds)
    assert (board.best.values["neighborhood"], board.best.values["alpha"]) == (5, 0.3)


def test_the_plain_model_gets_every_learning_rate(tiny, tmp_path, scripted):
    search(tiny, tmp_path, 3, learning_rate=[0.1, 0.01])
    assert [values for values, _ in scripted[:2]] == [PLAIN | {"learning_rate": rate} for rate in (0.01, 0.1)]


def test_the_bayesian_model_spends_no_trial_on_a_repeat(tiny, tmp_path, scripted):
    table = {"algorithm": "bayesian", "conditioning": [], "neighborhood": [3, 5, 7, 9]}
    search(tiny, tmp_path, 4, **table)
    search(tiny, tmp_path, 5, **table)
    assert sorted(values["neighborhood"] for values, _ in scripted) == [0, 3, 5, 7, 9]


@pytest.mark.parametrize(("trials", "conditioning"), [(None, ["cbn", "cgn"]), (None, []), (6, ["cbn", "cgn"])])
def test_hyperband_gives_its_leader_and_plain_the_full_length(tiny, tmp_path, scripted, trials, conditioning):
    recipe = tiny | {"training": {"epochs": 9}}
    board = search(recipe, tmp_path, trials, algorithm="hyperband", conditioning=conditioning)
    short = [trial for trial in board.trials if trial.epochs]
    assert short[0].values in [trial.values for trial in board.ranked]
    assert board.best.epochs is None
    assert board.plain.epochs is None
    assert len(scripted) == len(board.trials) == (trials or len(scripted))
    assert search(recipe, tmp_path, trials, algorithm="hyperband", conditioning=conditioning) == board
    assert len(scripted) == len(board.trials)


def test_more_trials_carry_on_as_if_they_had_been_asked_for_at_once(tiny, tmp_path, scripted):
    search(tiny, tmp_path / "a", 3)
    search(tiny, tmp_path / "a", 7)
    search(tiny, tmp_path / "b", 7)
    assert scripted[:7] == scripted[7:]


def test_a_failed_trial_is_reported_with_its_cause(tiny, tmp_path, scripted, capsys):
    board = search(tiny, tmp_path, 21, neighborhood=[5, 13], conditioning="cbn")
    assert [trial.error for trial in board.trials[-7:]] == ["MemoryError('=too large')"] * 7
    assert len(board.ranked) == 14
    assert "Traceback" not in capsys.readouterr().err
    with (tmp_path / "leaderboard.csv").open() as file:
        *_, last = csv.DictReader(file)
    assert (last["neighborhood"], last["score"], last["error"]) == ("13", "", "MemoryError('=too large')")


def test_a_search_in_which_all_fails_says_why(tiny, tmp_path):
    with pytest.raises(kc.InputError, match=r"No full-length trial succeeded:\n.*The loss became"):
        search(tiny, tmp_path, 1, learning_rate=1e30)
    assert not (tmp_path / "best.toml").exists()


def test_a_folder_belongs_to_one_search(tiny, patches, tmp_path, scripted):
    out = tmp_path / "out"
    search(tiny, out, 2)

    def with_data(**replaced):
        return tiny | {"data": tiny["data"] | {"source": patches(tmp_path / "patches.npz", **replaced)}}

    search(with_data(), out, 2)
    for recipe, table, difference in [
        (tiny, {"alpha": [1, 2]}, "search.alpha"),
        (tiny, {"select": "worst_domain"}, "search.select"),
        (tiny | {"seed": 1}, {}, "seed"),
    ]:
        with pytest.raises(kc.InputError, match=f"differs from this one in {difference}"):
            search(recipe, out, 2, **table)
    for change in ({"label": lambda a: 1 - a["label"]}, {"site": lambda a: a["site"][::-1]}):
        with pytest.raises(kc.InputError, match="differs from this one in the data"):
            search(with_data(**change), out, 2)
    with filelock.FileLock(out / ".lock"), pytest.raises(kc.InputError, match="Another process"):
        search(tiny, out, 2)
    with pytest.raises(kc.InputError, match="not a search"):
        search(tiny, tmp_path, 2, overwrite=True)
    assert len(scripted) == 2

    (out / "notes.txt").write_text("mine")
    assert len(search(tiny, out, 1, overwrite=True, alpha=[1, 2]).trials) == 1
    assert (out / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"search.neighbourhood": [3]}, "Did you mean 'neighborhood'"),
        ({"search.neighborhood": [4]}, "odd sizes"),
        ({"search.conditioning": "cgn", "data.metadata": []}, "no metadata is named"),
        ({"search.neighborhood": 0, "data.metadata": []}, "nothing to search"),
        ({"search.domains": "d"}, "Unknown source domain 'd'"),
        ({"search.select": "held_out", "data.hold_out": ["b", "c", "d"]}, "two or more"),
        ({"search.select": "validation", "search.domains": "a"}, "no effect"),
        ({"search.styles.turned.rotate": 10}, "only how an image looks"),
    ],
)
def test_a_mistake_shows_before_any_trial(tiny, changes, message):
    with pytest.raises(kc.InputError, match=message):
        HyperModel(tiny, changes=changes)


def test_the_command_leaves_a_recipe_that_trains_to_the_best_score(tiny, tmp_path):
    recipe, out = tmp_path / "recipe.toml", tmp_path / "search"
    recipe.write_text(Recipe.parse(tiny).to_toml())
    arguments = [recipe, "--out", out, "--trials", 2, "--select", "worst_domain", "--set", "search.neighborhood=0"]
    result = CliRunner().invoke(app, ["tune", *map(str, arguments)])
    assert result.exit_code == 0, result.output
    assert "Selection rule: AUC on the validation data of the worst source domain" in result.stdout
    assert (out / "scores.png").exists()
    scores = [json.loads(path.read_text())["score"] for path in (out / "trials").iterdir()]
    card = kc.train(out / "best.toml", tmp_path / "run", verbose=False).card
    assert len(set(scores)) == 2
    assert min(found["auc"] for found in card["validation_by_domain"].values()) == pytest.approx(max(scores))
    assert list(card["scores"]) == ["d"]
