"""`perfd run` around scripts that have no line of perfd's."""

import json
import os
import sys
import textwrap
import venv

import pytest

import perfd
from perfd.integrations._auto import _is_wanted
from tests.support.processes import PERFD, ROOT, python_command, run

TRAINER = """
    import sys, tempfile, datasets, transformers
    from tests.support.models import build, tiny_config

    datasets.disable_progress_bars()
    data = datasets.Dataset.from_dict({"n": range(12)})
    data = data.map(lambda row: {"input_ids": [7] * 10, "labels": [7] * 10}, desc="Tokenizing")
    def train(*callbacks):
        arguments = transformers.TrainingArguments(
            sys.argv[1], use_cpu=True, num_train_epochs=1, save_strategy="no", report_to=[]
        )
        model = build(tiny_config("llama"))
        transformers.Trainer(model, arguments, train_dataset=data, callbacks=[*callbacks]).train()

    import perfd, time
    while not perfd.client.stats():
        time.sleep(0.01)
    print(perfd.client._default.session.recorder.snapshot().stages[0].done)
    class Failing(transformers.TrainerCallback):
        def on_epoch_end(self, *_, **__):
            raise MemoryError
    try:
        train(Failing())
    except MemoryError:
        train()
    from perfd.integrations.transformers import PerfdCallback
    train(PerfdCallback("own callback"))

    class Trial:  # as Optuna's
        def report(self, value, step):
            pass
    trial = Trial()
    class Pruning(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            if perfd.client.stats():
                trial.report(perfd.client.stats()["mfu_ratio"], state.global_step)
    perfd.client.init("pruned")
    train(Pruning())

    def tell(step):
        perfd.client.report(step, 1)
    class ByHand(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            tell(state.global_step)
    perfd.client.init("by hand")
    train(ByHand())
"""


def under_perfd(daemon, command, *flags, **env):
    result = run([*PERFD, "run", *flags, "--", *command], daemon.env | env, timeout=200, cwd=ROOT)
    assert result.returncode == 0, result.stderr
    return result


def test_a_trainer_is_counted_once_and_its_map_is_a_stage(serve, tmp_path):
    daemon, summary = serve(), tmp_path / "summary.json"
    result = under_perfd(daemon, [*python_command(TRAINER), tmp_path], "--summary", summary)
    tokens = {run["run"]: run["trained_tokens"] for run in json.loads(summary.read_text())["runs"]}
    assert tokens.pop("pruned") == 120
    assert (tokens.pop("own callback"), tokens.pop("by hand"), *tokens.values()) == (
        120,
        2,
        120,
        120,
    )
    assert result.stdout.startswith("12\n")
    assert "is ignored" not in result.stderr
    (warning,) = (line for line in result.stderr.splitlines() if "not attached" in line)
    assert "because ByHand.on_step_end() calls perfd's report()" in warning


def test_the_older_name_of_lightning_is_attached_to_as_well(daemon):
    code = """
        import pytorch_lightning as pl, torch
        class Module(pl.LightningModule):
            def training_step(self, batch):
                return self.table(batch).sum()
            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), 0.1)
        module = Module()
        module.table = torch.nn.Embedding(9, 2)
        trainer = pl.Trainer(accelerator="cpu", max_epochs=1, barebones=True)
        trainer.fit(module, torch.utils.data.DataLoader(torch.ones(6, 7).long(), 2))
    """
    under_perfd(daemon, python_command(code), PERFD_RUN="older")
    assert daemon.runs()["older"]["trained_tokens"] == 42


@pytest.fixture
def packages(tmp_path):
    """A sitecustomize of the user's, and just enough of a package named transformers."""
    (tmp_path / "sitecustomize.py").write_text("print('mine', flush=True); MINE = True")
    (tmp_path / "transformers").mkdir()
    (tmp_path / "transformers/trainer.py").write_text("class Trainer:\n  def train(self): ...")
    return tmp_path


PROBE = """
    import os, sys, sitecustomize
    print(sitecustomize.MINE, "perfd" in sys.modules)
    from transformers import trainer
    print(hasattr(trainer.Trainer.train, "__wrapped__"), type(trainer.__loader__).__name__)
    print(len(os.environ["PYTHONPATH"].split(os.pathsep)))
"""


@pytest.mark.parametrize(
    ("flags", "inner", "is_attached"),
    [
        ([], [], True),
        (["--no-attach"], [], False),
        ([], [*PERFD, "run", "--no-attach", "--"], False),
    ],
    ids=["attached", "not attached", "nested"],
)
def test_an_existing_sitecustomize_runs_and_perfd_need_not_be_installed(
    daemon, packages, flags, inner, is_attached
):
    venv.create(packages / "env")
    (packages / "perfd").mkdir()  # a clone beside the script
    python = [packages / "env/bin/python", *["-P"] * (sys.version_info >= (3, 11))]
    command = [*inner, *python, "-c", textwrap.dedent(PROBE)]
    lines = under_perfd(daemon, command, *flags, PYTHONPATH=packages).stdout.splitlines()
    expected = ["mine", "True False", f"{is_attached} SourceFileLoader", str(1 + is_attached)]
    assert lines[-4:] == expected


def test_without_a_python_path_none_is_left_or_added(daemon, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    command = ["sh", "-c", 'echo "${PYTHONPATH-unset}"']
    assert under_perfd(daemon, command, "--no-attach").stdout == "unset\n"
    assert os.pathsep not in under_perfd(daemon, command).stdout


def test_a_package_that_it_cannot_attach_to_still_imports(daemon, packages):
    (packages / "transformers/trainer.py").write_text("")
    (packages / "transformers/__init__.py").write_text("")
    result = under_perfd(daemon, python_command("import transformers.trainer"), PYTHONPATH=packages)
    assert "perfd: not attached to transformers.trainer" in result.stderr


def test_a_script_that_says_whose_counts_it_reports_is_left_alone(finished, caplog):
    assert _is_wanted(int, [], None)
    perfd.client.init(scope="job")
    assert not _is_wanted(int, [], None)
    assert "not attached to the trainer, because the script has" in caplog.text


def test_a_trainer_that_has_the_callback_gets_no_second_one_and_no_warning(finished, caplog):
    assert not _is_wanted(int, [1], None)
    assert not caplog.text


@pytest.mark.parametrize(
    ("imports", "body", "reports"),
    [
        ("import perfd", "perfd.client.report(1)", True),
        ("import perfd.client as c", "c.report(1)", True),
        ("from perfd.client import report", "report(1)", True),
        ("from perfd.client import report as tell", "tell(1)", True),
        ("", "import perfd.client; perfd.client.report(1)", True),
        ("", "import perfd.client as c; c.report(1)", True),
        ("", "from perfd import client; client.report(1)", True),
        ("", "from perfd.client import stats, report as tell; tell(1)", True),
        ("import perfd", "client = perfd.client; client.report(1)", True),
        ("", "self.client.report(1)", True),
        ("import perfd\ndef tell(): perfd.client.report(1)", "tell()", True),
        ("import perfd", "trial.report(perfd.client.stats()['mfu_ratio'])", False),
        ("import perfd", "self.trial.report(perfd.client.stats()['mfu_ratio'], 1)", False),
        ("from perfd.client import report, stats", "trial.report(stats())", False),
        ("", "from perfd.client import stats; trial.report(stats())", False),
        ("import perfd\ndef report(figures): ...", "report(perfd.client.stats())", False),
        ("import perfd\ndef tell(t): t.report(perfd.client.stats())", "tell(trial)", False),
    ],
)
def test_only_perfds_own_report_keeps_it_from_attaching(imports, body, reports, finished, caplog):
    perfd.client.init()  # a new session has warned of nothing
    script = {"__name__": "__main__"}
    exec(f"{imports}\nclass Callback:\n  def on_step_end(self, trial): {body}", script)
    callback = script["Callback"]()
    callback.client, callback.trial = perfd.client.Client(), object()
    assert _is_wanted(int, [callback], None) is not reports
    assert ("because Callback.on_step_end() calls" in caplog.text) is reports
    callback.client.finish()
