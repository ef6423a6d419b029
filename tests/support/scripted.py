"""Makes a tiny model write a given text, and gives it another chat template."""

import shutil

import transformers

from mmbatch.pipeline.engine.sampler import Sampler


def with_tokenizer(model, folder, template, change=None):
    """A copy of a text model, whose vocabulary has room for two more tokens."""
    shutil.copytree(model, folder)
    (folder / "chat_template.jinja").unlink()
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.chat_template = template
    if change:
        change(tokenizer)
    tokenizer.save_pretrained(folder)
    return folder


def script(monkeypatch, model, write, after="assistant\n"):
    """`write` takes a sequence, and gives the text that is to follow `after` in it."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    sample = Sampler.start

    def steered(self, logits, sequences):
        logits = logits.clone()
        for row, sequence in zip(logits, sequences, strict=True):
            so_far = tokenizer.decode(sequence.tokens(0, sequence.length)).rpartition(after)[2]
            whole = write(sequence) + tokenizer.eos_token
            if whole.startswith(so_far):
                row[tokenizer.encode(whole.removeprefix(so_far))[0]] = 1000
        return sample(self, logits, sequences)

    monkeypatch.setattr(Sampler, "start", steered)
