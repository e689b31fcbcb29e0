"""What a script did before perfd knew torchtitan: it reports from its own `train_step`."""

from torchtitan.trainer import Trainer

import perfd

train_step = Trainer.train_step


def reporting_step(self, batches):
    train_step(self, batches)
    perfd.client.report(self.step, tokens=1000, flops=1e9)


Trainer.train_step = reporting_step
