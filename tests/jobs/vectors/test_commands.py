"""`mmbatch search` and `mmbatch duplicates`."""

import json
import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest
from PIL import Image

import mmbatch
from mmbatch.jobs.vectors import neighbours
from mmbatch.models.inputs.perceptual_hash import perceptual_hash


def scene(seed, size=(320, 240)):
    """Smooth, as a photo is."""
    spots = np.random.default_rng(seed).integers(0, 256, (6, 8, 3), np.uint8)
    return Image.fromarray(spots).resize(size, Image.Resampling.BICUBIC)


@pytest.fixture
def embed(tmp_path, monkeypatch, command, checkpoint):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "photos").mkdir()
    for seed in range(6):
        scene(seed).save(f"photos/{seed}.png")
    scene(1).resize((160, 120)).save("photos/small-1.jpg", quality=70)
    scene(1).save("photos/worse-1.jpg", quality=40)
    shutil.copy("photos/4.png", "photos/same-4.png")
    (tmp_path / "photos" / "z.png").write_bytes(b"broken")

    def call(*flags, model="siglip"):
        job = ["--input", "photos", "--model", checkpoint(model), "--scheduler", "inline"]
        code, printed = command("encode", *job, "--embeddings", "vectors", *flags)
        assert code == 3, printed

    return call


def test_search_gives_the_nearest_rows(embed, command, checkpoint):
    embed()
    rows = mmbatch.read("vectors").to_pylist()[:-1]
    found = json.loads(command("search", "vectors", "photos/2.png", "--top", 4, "--json")[1])
    cosines = {row["path"]: np.dot(row["embedding"], rows[2]["embedding"]) for row in rows}
    assert found[0] == {"row_index": 2, "path": "2.png", "score": pytest.approx(1, abs=1e-5)}
    best = sorted(cosines.values(), reverse=True)[:4]
    assert [row["score"] for row in found] == pytest.approx(best, abs=1e-5)
    assert [cosines[row["path"]] for row in found] == pytest.approx(best, abs=1e-5)

    lines = command("search", "vectors", "a cat", "--top", 50)[1].splitlines()
    assert (lines[0].split(), len(lines)) == (["score", "row_index", "path"], 10)
    other = checkpoint("clip")
    for flags, cause in [
        (["gone.jpg"], "there is none"),
        (["photos/z.png"], "The query can't be used"),
        (["word " * 40], "the model takes 24"),
        (["a cat", "--model", other], "not those that made the embeddings"),
    ]:
        code, printed = command("search", "vectors", *flags)
        assert code == 2
        assert cause in printed


def test_copies_are_grouped_and_a_later_job_skips_them(embed, command, jobs):
    embed()
    code, printed = command("duplicates", "vectors", "--to", "groups.parquet")
    table = pq.read_table("groups.parquet").to_pydict()
    assert (code, list(table)) == (0, ["row_index", "path", "group", "keep"])
    assert table["group"] == [0, 1, 2, 3, 4, 5, 4, 1, 1, 6]
    assert table["keep"] == [True] * 6 + [False] * 3 + [True]
    assert "3 (30%), of 2" in printed
    assert "--overwrite" in command("duplicates", "vectors", "--to", "groups.parquet")[1]
    later = jobs.run(
        "groups.parquet", prompt="{path}Why?", media_root="photos", when={"keep": True}
    )
    assert (later.report["media_encoded"], later.report["skipped"]) == (6, {"response": 3})
    command("duplicates", "vectors", "--to", "alike.parquet", "--cosine", 0)
    assert pq.read_table("alike.parquet")["group"].to_pylist() == [0] * 9 + [1]


def test_a_captioners_embeddings_need_an_image_or_a_cosine(embed, command):
    embed("--prompt", "{image}", model="smolvlm")
    assert "Words can't search" in command("search", "vectors", "a cat")[1]
    found = json.loads(command("search", "vectors", "photos/3.png", "--json")[1])
    assert found[0]["path"] == "3.png"
    assert "--cosine" in command("duplicates", "vectors", "--to", "groups.parquet")[1]
    command("duplicates", "vectors", "--to", "groups.parquet", "--cosine", 1)
    assert pq.read_table("groups.parquet")["group"].to_pylist()[4:7] == [4, 5, 4]


def test_the_perceptual_hash_never_changes():
    assert perceptual_hash(scene(0)).tobytes().hex() == "fc9848e313c4ae3b"


def pairs_in(found):
    return {frozenset(pair) for ones, others in found for pair in zip(ones, others, strict=True)}


def test_cells_find_the_pairs_that_all_comparisons_would(monkeypatch):
    monkeypatch.setattr(neighbours, "ALL_PAIRS_ROWS", 100)
    chance = np.random.default_rng(0)
    vectors = chance.normal(size=(3000, 64))
    vectors[2500:] = vectors[:500] + 0.15 * chance.normal(size=(500, 64))
    found = pairs_in(neighbours.look_alikes(vectors.astype(np.float16), np.arange(3000), 0.95))
    planted = {frozenset([row, 2500 + row]) for row in range(500)}
    assert found <= planted
    assert len(found) >= 495


def test_copies_need_a_near_hash_and_a_near_vector():
    chance = np.random.default_rng(0)
    bits = chance.integers(0, 2, (2000, 64), np.uint8)
    vectors = chance.normal(size=(2000, 64))
    for row in range(300):
        bits[1000 + row] = bits[row]
        bits[1000 + row, chance.choice(64, row % 10, replace=False)] ^= 1
    vectors[1000:1200] = vectors[:200]
    found = neighbours.copies(
        vectors.astype(np.float16), np.arange(2000), np.packbits(bits, axis=1)
    )
    assert pairs_in(found) == {frozenset([row, 1000 + row]) for row in range(200) if row % 10 <= 7}
