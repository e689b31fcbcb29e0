"""A Llama under Accelerate, with accumulation, a DataLoader and a saved state."""

import sys

import torch
import transformers

from tests.loops.scripts.common import STEPS, Record, padded

ACCUMULATION = 2
batch_for = padded


def make_model():
    torch.manual_seed(0)
    sizes = {"hidden_size": 48, "intermediate_size": 80, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=104, num_hidden_layers=2, use_cache=False, **sizes)
    return transformers.LlamaForCausalLM(config)


def tokens_in(batch):
    return int(batch["attention_mask"].sum())


def loss_of(model, batch):
    return model(**batch).loss


def main(resumes):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=ACCUMULATION)
    model, record = make_model(), Record()
    loader = torch.utils.data.DataLoader(
        range(2 * STEPS * ACCUMULATION), collate_fn=lambda seeds: {"seed": seeds[0]}
    )
    optimizer = torch.optim.AdamW(model.parameters())
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    if resumes:
        accelerator.load_state("../accelerate/state")
    for batch in loader:
        record.seeds.append(batch["seed"])
        with accelerator.accumulate(model):
            loss = loss_of(model, padded(batch["seed"]))
            accelerator.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
        record.add(loss)
    accelerator.save_state("state")
    record.write()


if __name__ == "__main__":
    main(resumes="resume" in sys.argv)
