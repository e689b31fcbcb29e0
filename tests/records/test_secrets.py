import shlex

import pytest

from perfd._records.secrets import Secrets

HF = "hf_" + "aB3" * 11


@pytest.mark.parametrize(
    "command",
    [
        "train --token §",
        "train --hf_token=§ --lr 1",
        "train --api-key § --password §",
        "train --wandbKey §",
        "train --aws-access-key-id §",
        "train logger.wandb.api_key=§",
        "env HF_TOKEN=§ AWS_SECRET_ACCESS_KEY=§ DB_PASS=§ train",
        "docker run -e WANDB_API_KEY=§ image",
        "docker run --env=HF_TOKEN=§ image",
        "train --data s3://§@bucket/path",
        "train --data https://host/file?sig=§",
        "curl -H 'Authorization: Bearer §'",
        "curl -H 'X-Api-Key: §'",
        "sh -c 'export HF_TOKEN=§ && train --auth § --lr 1'",
        "sh -c 'wandb login § && train'",
        "wandb login §",
        "sh -c 'train --hf-token \\\n  § --lr 1'",
        "sh -c 'train --token\t§;train --lr 1'",
        "sh -c 'HF_TOKEN=§ train --lr 1'",
        "curl -H 'Authorization: Token §'",
        "train postgres://me:a/§@db/runs",
    ],
)
def test_a_secret_is_found_by_its_place(command):
    secret = "s3cr3t-Value.0123456789"
    shown = Secrets(shlex.split(command.replace("§", secret)), {}).command
    assert secret not in "".join(shown)
    assert shown[0] == command.split()[0]
    assert "--lr 1" not in command or " ".join(shown).endswith("--lr 1")


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        (["--password", "two words"], ["--password", "***"]),
        (["--password=two words"], ["--password=***"]),
        (["--token", "-x7"], ["--token", "***"]),
        (["postgres://me:p@ss@db/runs"], ["postgres://***@db/runs"]),
        (['{"hub_token": "a b", "lr": 1}'], ['{"hub_token": ***, "lr": 1}']),
        (["sh", "-c", "train --secret 'a b' -v"], ["sh", "-c", "train --secret *** -v"]),
        (["train", HF, f"--with={HF}"], ["train", "***", "--with=***"]),
        (["train", "-k", "from-the-environment"], ["train", "-k", "***"]),
    ],
)
def test_only_the_secret_is_replaced(command, expected):
    assert Secrets(command, {"WANDB_API_KEY": "from-the-environment"}).command == expected


def test_an_ordinary_command_stays_whole():
    command = shlex.split(
        "torchrun --nproc-per-node 8 /usr/bin/train.py --tokenizer gpt2 --max-tokens 4096 "
        "--keys a,b --monkey 3 --use_auth_token --bypass 1 --model hf_models/task-specific-llama "
        "--rdzv-endpoint node1:29500 --data https://host/token/file model.tokenizer=gpt2 "
        "basic config --eos_token <eos> https://host:8080/model@main"
    )
    assert Secrets(command, {"PWD": "/usr/bin", "SHORT_KEY": "8"}).command == command


def test_a_message_hides_a_secret_that_was_cut_and_a_key_of_a_known_form():
    secrets = Secrets(["--api-key", key := "0123456789abcdef" * 4], {})
    evidence = {"failures": [{"title": f"bad: {key[:30]}. See {HF}"}], "file": key}
    assert secrets.hide(evidence) == {"failures": [{"title": "bad: ***. See ***"}], "file": key}


def test_a_message_hides_a_urls_password_and_a_bearer_token_that_the_command_lacks():
    text = "postgres://u:hunter2@db/x refused Bearer abc123def. Missing key: lr, at http://db:80/x"
    hidden = "postgres://***@db/x refused Bearer *** Missing key: lr, at http://db:80/x"
    assert Secrets((), {}).hide({"message": text}) == {"message": hidden}
