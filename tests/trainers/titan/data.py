"""A tokenizer with a token for each word, and files of documents and of conversations."""

import json
import random

PAD, BOS, EOS = 0, 1, 2
WORDS = [f"w{number}" for number in range(100)]
TEMPLATE = "{% for message in messages %}{{ message['content'] }} {% endfor %}"


def write(folder):
    vocabulary = {token: number for number, token in enumerate(["<pad>", "<s>", "</s>", *WORDS])}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "<pad>"},
    }
    settings = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": TEMPLATE}
    (folder / "words").mkdir()
    (folder / "words/tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "words/tokenizer_config.json").write_text(json.dumps(settings))

    chance = random.Random(0)

    def words(most):
        return " ".join(chance.choices(WORDS, k=chance.randint(2, most)))

    # 0.4 would cut a document of over 64 tokens in two.
    rows = [{"text": words(60), "question": words(20), "answer": words(30)} for _ in range(500)]
    (folder / "data").mkdir()
    (folder / "data/train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def documents_in(row):
    """Return the lengths in a row of ids. A document begins with BOS, or with the row."""
    lengths = []
    for token in row:
        if token == BOS or not lengths:
            lengths.append(0)
        lengths[-1] += 1
    return lengths


def without_padding(row):
    """Since 0.3, no real input is EOS: it is only a document's last label."""
    return [token for token in row if token not in (PAD, EOS)]
