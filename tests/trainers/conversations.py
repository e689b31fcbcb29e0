"""Invented conversations, and their tokens in ChatML if each byte is one."""

import json

SPECIAL = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")
ROLES = ("system", "user", "assistant")
CONVERSATIONS = [
    dict(
        zip(
            ROLES, ("Be brief.", "Why" + "?" * (n * 7 % 23), "So" + "." * (n * 5 % 17)), strict=True
        )
    )
    for n in range(48)
]
# A turn is <|im_start|>role\ntext<|im_end|>\n.
TOKENS = sum(len(role) + len(text) + 4 for each in CONVERSATIONS for role, text in each.items())


def write(path):
    scheduler = [[{"role": k, "content": v} for k, v in each.items()] for each in CONVERSATIONS]
    path.write_text("".join(json.dumps({"messages": each}) + "\n" for each in scheduler))
    return path
