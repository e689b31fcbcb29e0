"""Lightning in this process, with a model that is not one of transformers."""

import csv
import pickle
import time

import lightning
import pytest
import torch
import transformers
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from pytest import approx

import perfd
from perfd.integrations.lightning import PerfdCallback
from tests.support.processes import wait_for

pytestmark = pytest.mark.filterwarnings("ignore:.*(workers|dirpath|LeafSpec|is not empty)")


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(8, 1)

    def training_step(self, batch):
        time.sleep(0.01)  # a rate needs some time
        return self.layer(batch[0]).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def work(batch):
    return {"tokens": batch[0].numel(), "flops": 1e6, "samples": len(batch[0])}


def fit(*callbacks, ckpt_path=None, **options):
    """Each epoch has four batches of five rows of eight."""
    saves = any(isinstance(each, ModelCheckpoint) for each in callbacks)
    options = {"max_epochs": 1, "logger": False, "enable_checkpointing": saves, **options}
    trainer = lightning.Trainer(
        accelerator="cpu", callbacks=list(callbacks), enable_progress_bar=False, **options
    )
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(torch.ones(20, 8)), 5)
    trainer.fit(Module(), loader, ckpt_path=ckpt_path)
    return trainer


def test_a_function_counts_the_work_and_the_loggers_get_mfu(tmp_path, finished):
    def hold(trainer, *_):
        if trainer.global_step == 3:
            wait_for(lambda: perfd.client.stats().get("mfu_ratio"))

    logger = CSVLogger(tmp_path)
    callbacks = LambdaCallback(on_train_batch_start=hold), PerfdCallback(work=work), PerfdCallback()
    trainer = fit(*callbacks, logger=logger, log_every_n_steps=4)
    assert (finished()["trained_tokens"], finished()["trained_flops"]) == (160, 4e6)
    (row,) = csv.DictReader(next(tmp_path.rglob("metrics.csv")).read_text().splitlines())
    assert float(row["tokens_per_second_per_device"]) / 40 == approx(float(row["mfu"]) * 1e6)
    assert row["step"] == "3"
    assert "save_checkpoint" not in vars(trainer)


def test_without_one_the_flops_are_counted_and_there_are_samples_per_second(finished, caplog):
    fit(PerfdCallback())
    view = finished()
    rates = view["overall"]
    assert rates["samples_per_second"] == approx(5 / rates["step_seconds"])
    assert (view["trained_tokens"], rates["tokens_per_second"]) == (None, None)
    # The forward pass and the weight's gradient, for 20 rows.
    assert (view["trained_flops"], view["trained_estimated"]) == (2 * 2 * 8 * 20, False)
    assert not [record for record in caplog.records if record.name == "perfd"]


@pytest.mark.filterwarnings("error:Be aware")
def test_one_process_keeps_its_state_inside_the_checkpoint_which_loads_without_perfd(
    tmp_path, finished
):
    fit(PerfdCallback("earlier", work=work), ModelCheckpoint(tmp_path))
    (path,) = tmp_path.iterdir()
    assert torch.load(path, weights_only=True)["perfd"]["tokens"] == 160
    assert fit(ModelCheckpoint(tmp_path / "a"), ckpt_path=path, max_epochs=2).global_step == 8
    fit(PerfdCallback(work=work), ModelCheckpoint(tmp_path / "b"), ckpt_path=path, max_epochs=2)
    view = finished()
    assert (view["trained_tokens"], view["trained_estimated"], view["restarts"]) == (320, False, 1)


def test_the_trainer_may_be_pickled_while_it_fits_and_saved_afterwards(tmp_path, finished):
    """A loader's spawned workers get the trainer with a DataModule's `collate_fn`."""
    copies = []

    class Pickling(lightning.Callback):
        def __reduce__(self):
            return lightning.Callback, ()

        def on_train_epoch_end(self, trainer, module):
            copies.append(pickle.loads(pickle.dumps(trainer)))

    fit(Pickling(), PerfdCallback(work=work)).save_checkpoint(tmp_path / "after.ckpt")
    assert copies[0].save_checkpoint.__self__ is copies[0]
    assert torch.load(tmp_path / "after.ckpt")["perfd"]["tokens"] == finished()["trained_tokens"]


def test_t5_counts_its_source_and_its_target(finished):
    class Translator(Module):
        def __init__(self):
            lightning.LightningModule.__init__(self)
            config = transformers.T5Config(
                d_model=8, d_ff=8, num_layers=1, decoder_start_token_id=0
            )
            self.model = transformers.T5ForConditionalGeneration(config)

        def training_step(self, batch):
            return self.model(**batch).loss

    row = {"input_ids": torch.full((8,), 7), "labels": torch.full((56,), 7)}
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=1, callbacks=[PerfdCallback()], **quiet
    )
    trainer.fit(Translator(), torch.utils.data.DataLoader([row] * 4, 4))
    assert finished()["trained_tokens"] == 4 * (8 + 56)
