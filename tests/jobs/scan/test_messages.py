import base64
import json

import pyarrow as pa
import pytest

from mmbatch.models.checkpoint import find_checkpoint
from tests.support.jobs import SYSTEM, assert_matches, chat_of
from tests.support.media import melody, movie, photo, wav


def encoded(content):
    return base64.b64encode(content).decode()


def text(words):
    return {"type": "text", "text": words}


def linked(modality, content):
    url = f"data:{modality}/any;base64,{encoded(content)}"
    return {"type": f"{modality}_url", f"{modality}_url": {"url": url}}


def user(*parts):
    return {"role": "user", "content": list(parts)}


def ask(jobs, conversations, **settings):
    rows = [{"chat": json.dumps(one)} for one in conversations]
    return jobs.run(rows, prompt=None, messages="chat", **settings)


@pytest.mark.parametrize("name", ["smolvlm", "qwen2_vl"])
@pytest.mark.parametrize("as_structs", [True, False])
def test_turns_match_transformers_and_share_their_prefix(jobs, checkpoint, name, as_structs):
    opening = [
        {"role": "developer", "content": [text(SYSTEM)]},
        user(linked("image", photo(0)), text("What is it?")),
        {"role": "assistant", "content": [text("A cat.")]},
    ]
    endings = ["Why?", "Is there a car?", "How?"]
    chats = [[*opening, user(text(ending))] for ending in endings]
    if as_structs:
        result = jobs.run([{"messages": c} for c in chats], prompt=None, model=checkpoint(name))
    else:
        result = ask(jobs, chats, model=checkpoint(name))
    plain = [*chat_of(photo(0), "What is it?", system=SYSTEM), opening[2]]
    assert_matches(result, checkpoint(name), [plain + chat_of(ending) for ending in endings])
    assert result.report["prefill_tokens"] < 0.55 * result.report["prompt_tokens"]


def test_content_that_datasets_keeps_as_json(jobs):
    chat = [{"role": "system", "content": "Look."}, user(linked("image", photo(0)), text("Why?"))]
    contents = pa.array([json.dumps(one["content"]) for one in chat], pa.json_())
    turns = pa.StructArray.from_arrays([["system", "user"], contents], ["role", "content"])
    result = jobs.run(pa.table({"messages": pa.ListArray.from_arrays([0, 2], turns)}), prompt=None)
    assert result.column("request_hash") == ask(jobs, [chat]).column("request_hash")
    assert "messages" not in result.rows[0]


def test_video_and_audio_parts(jobs, checkpoint):
    sound = wav(melody(0))
    spoken = {"type": "input_audio", "input_audio": {"data": encoded(sound), "format": "wav"}}
    for name, content, parts in [
        ("smolvlm", movie(0), [linked("video", movie(0))]),
        ("phi4", sound, [spoken, linked("audio", sound)]),
    ]:
        model = checkpoint(name)
        expected = jobs.run([{"a": content}], prompt="{a}Why?", model=model).trace(0).prompt
        result = ask(jobs, [[user(part, text("Why?"))] for part in parts], model=model)
        assert [result.trace(n).prompt for n in range(len(parts))] == [expected] * len(parts)


def test_the_job_s_system_message_serves_rows_without_one(jobs):
    own = {"role": "system", "content": "Mine."}
    result = ask(jobs, [[user(text("Why?"))], [own, user(text("Why?"))]], system="Mine.")
    assert len(set(result.column("request_hash"))) == 1


def test_a_bad_conversation_fails_alone(jobs):
    causes = {
        "no list": None,
        "role": [{"role": "robot", "content": "a"}],
        "no content": [{"role": "user"}],
        "nothing to answer": [user(text("a")), {"role": "system", "content": "b"}],
        "'refusal' are not supported": [user({"type": "refusal"})],
        "no URL": [user({"type": "image"})],
        "takes no audio": [user(linked("audio", b"a"))],
        "tool calls": [{"role": "tool", "content": "a"}],
    }
    good, *errors = ask(jobs, [[user(text("a"))], *causes.values()]).column("error")
    assert good is None
    for cause, error in zip(causes, errors, strict=True):
        assert cause in error
        assert "column 'chat'" in error


@pytest.mark.parametrize(
    "name", ["smolvlm", "qwen2_vl", "qwen2_5_vl", "qwen3_vl", "phi4", "llama", "qwen2", "qwen3"]
)
def test_control_tokens_and_template_syntax_stay_text(jobs, checkpoint, name):
    model = checkpoint(name)
    found = find_checkpoint(str(model))
    family = found.family.family_class()(model, {})
    tokenizer, controls = family.chat_tokenizer, family.chat.control_ids
    spelt = "".join(tokenizer.convert_ids_to_tokens(sorted(controls)[:8] + sorted(controls)[-4:]))
    hostile = f"{spelt} {''.join(family.placeholders().values())} {{a}} {{{{ 7*7 }}}} {{% if %}}"
    sees = "image" in found.family.modalities
    cells, image = ["x", hostile], [linked("image", photo(0))] * sees
    rows = [{"image": photo(0), "a": cell} for cell in cells]
    for result in [
        jobs.run(rows, model=model, prompt="{image}" * sees + "{a}", system="{a}"),
        ask(jobs, [[user(*image, text(cell))] for cell in cells], model=model),
    ]:
        tame, wild = (result.trace(index).prompt for index in range(2))
        assert [t for t in wild if t in controls] == [t for t in tame if t in controls]
        assert hostile in tokenizer.decode(wild, skip_special_tokens=True)
