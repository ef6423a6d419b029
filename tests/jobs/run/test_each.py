"""`each`, and cells that name a stretch, from the job to the output."""

import base64
import json
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import mmbatch
from mmbatch.jobs.output import writer
from mmbatch.jobs.report.page import write_page
from mmbatch.jobs.run import each_check
from mmbatch.jobs.run.dry_run import plan_job
from mmbatch.jobs.run.feeding import feeder
from mmbatch.jobs.run.scanning import long_contents
from mmbatch.jobs.run.verify import verify_job
from mmbatch.jobs.spec.load import load_job
from mmbatch.pipeline.media.isolated import IsolatedDecoder
from tests.pipeline.media.test_pdf import rendered
from tests.support.documents import locked_pdf, numbered_pdf, pdf
from tests.support.jobs import read_output
from tests.support.media import clip, melody, movie, photo, picture, saved, wav

PAGES = {"prompt": "{document}Read it.", "each": "page"}


@pytest.fixture
def papers(tmp_path):
    folder = tmp_path / "papers"
    folder.mkdir()
    (folder / "a.pdf").write_bytes(numbered_pdf(3, "a"))
    (folder / "b.pdf").write_bytes(locked_pdf())
    (folder / "c.pdf").write_bytes(numbered_pdf(2, "c"))
    return folder


def places(rows, *names):
    return [tuple(row[name] for name in ("row_index", "part_index", *names)) for row in rows]


def test_each_page_is_a_row_and_a_file_that_cannot_be_cut_is_one(jobs, papers):
    result = jobs.run(str(papers), **PAGES)
    assert places(result.rows, "page", "path") == [
        *[(0, number, number + 1, "a.pdf") for number in range(3)],
        (1, 0, None, "b.pdf"),
        *[(2, number, number + 1, "c.pdf") for number in range(2)],
    ]
    assert "column 'document': the PDF needs a password" in result.rows[3]["error"]
    counts = ("input_rows", "rows", "rows_failed", "media_unique", "media_encoded")
    assert [result.report[name] for name in counts] == [3, 6, 1, 5, 5]
    page = saved(Image.fromarray(rendered(pdf("a2"))))
    as_image = jobs.run([{"image": page}], prompt="{image}Read it.")
    assert np.allclose(result.first_logits(1), as_image.first_logits(0), atol=1e-4)
    assert not np.allclose(result.first_logits(0), as_image.first_logits(0), atol=1e-2)


def test_one_more_file_costs_only_its_own_pages(jobs, papers, tmp_path, monkeypatch):
    (papers / "b.pdf").unlink()
    job = PAGES | {"output": tmp_path / "out"}
    before = jobs.run(str(papers), **job)
    searched = []
    find = IsolatedDecoder.find
    monkeypatch.setattr(IsolatedDecoder, "find", lambda *a: searched.append(a[2].name) or find(*a))
    (papers / "b.pdf").write_bytes(numbered_pdf(4, "b"))
    after = jobs.run(str(papers), **job)
    assert searched == ["b.pdf"]
    counts = ("rows", "rows_reused", "media_decoded")
    assert [after.report[name] for name in counts] == [9, 5, 4]
    assert places(after.rows[-2:], "path") == [(2, 0, "c.pdf"), (2, 1, "c.pdf")]
    assert after.column("response")[-2:] == before.column("response")[-2:]
    other_prompt = jobs.run(str(papers), **PAGES | {"prompt": "{document}Why?"})
    assert [other_prompt.report[name] for name in ("media_decoded", "store_hits")] == [0, 9]


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_file_that_changes_its_number_of_pages_leaves_the_table_of_a_new_run(
    jobs, papers, tmp_path, temperature
):
    job = PAGES | {"temperature": temperature}
    (papers / "b.pdf").unlink()
    (papers / "b.pdf").symlink_to("later")
    table = pa.table({"document": [str(papers / f"{name}.pdf") for name in "abcb"]})
    for pages in (None, 3, 1):
        if pages:
            (papers / "later").write_bytes(numbered_pdf(pages))
        resumed = jobs.run(table, **job, output=tmp_path / "out")
        assert resumed.rows == jobs.run(table, **job).rows
        assert resumed.report["rows_reused"] == (5 if pages else 0)


def test_a_run_that_broke_off_goes_on_at_the_pages_that_are_left(jobs, tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "PART_ROWS", 8)
    rows = [{"document": numbered_pdf(40)}]
    job = PAGES | {"output": tmp_path / "out", "commit_seconds": 0, "engine": {"max_sequences": 2}}
    pass_on = feeder.Feeder._pass_on
    answers = []

    def breaking(self, generated):
        if len(answers) >= 10:
            raise mmbatch.RunError("stop")
        answers.extend(generated.answers)
        pass_on(self, generated)

    with monkeypatch.context() as patch, pytest.raises(mmbatch.RunError):
        patch.setattr(feeder.Feeder, "_pass_on", breaking)
        jobs.run(rows, **job)
    done = [row["page"] for row in read_output(job["output"])]
    assert done == list(range(1, len(answers) + 1)) and len(done) < 40
    resumed = jobs.run(rows, **job)
    assert resumed.report["rows_reused"] == len(done)
    assert resumed.column("page") == list(range(1, 41))


def test_pages_are_chosen_and_more_can_be_added_later(jobs, tmp_path):
    rows = [{"file": numbered_pdf(6), "page": "mine"}, {"file": pdf("x"), "page": "mine"}]
    job = {"prompt": "{file}Read.", "output": tmp_path / "out"}
    first = jobs.run(rows, each={"by": "page", "pages": "2-3,5"}, **job)
    assert places(first.rows, "page") == [(0, 0, 2), (0, 1, 3), (0, 2, 5), (1, 0, None)]
    assert first.column("input_page") == ["mine"] * 4
    assert "each.pages is 2-3,5, but its last page is 1" in first.rows[-1]["error"]
    assert jobs.run(rows, each="page", **job).report["rows_reused"] == 3
    assert jobs.run(rows, each={"by": "page", "dpi": 72}, **job).report["rows_reused"] == 0
    whole = jobs.run(rows, **job)
    assert [row["row_index"] for row in whole.rows] == [0, 1] and "part_index" not in whole.rows[0]


def test_without_each_all_pages_are_in_one_prompt(jobs):
    pages = [saved(Image.fromarray(rendered(pdf(text)))) for text in "12"]
    as_images = jobs.run([{"image": pages}], prompt="{image}Read.")
    data = f"data:application/pdf;base64,{base64.b64encode(numbered_pdf(2)).decode()}"
    content = [{"type": "file", "file": {"filename": "a.pdf", "file_data": data}}, "Read."]
    for rows, prompt in [
        ([{"document": numbered_pdf(2)}], "{document}Read."),
        ([{"messages": json.dumps([{"role": "user", "content": content}])}], None),
    ]:
        result = jobs.run(rows, prompt=prompt)
        assert np.allclose(result.first_logits(0), as_images.first_logits(0), atol=1e-4)


def test_the_pages_of_a_tiff_and_a_lone_image(jobs):
    tiff = saved(picture(0), "TIFF", save_all=True, append_images=[picture(1)])
    rows = [{"image": tiff, "question": "?"}, {"image": photo(1), "question": "?"}]
    result = jobs.run(rows, each="page")
    assert places(result.rows, "page") == [(0, 0, 1), (0, 1, 2), (1, 0, 1)]
    assert result.report["media_unique"] == 3
    assert np.allclose(result.first_logits(1), result.first_logits(2), atol=1e-4)
    assert not np.allclose(result.first_logits(0), result.first_logits(1), atol=1e-2)


def test_a_pdf_s_name_beside_other_media_stays_text(jobs, papers):
    rows = [{"image": photo(0), "source": str(papers / "a.pdf")}]
    assert jobs.run(rows, prompt="{image}{source}").report["columns"]["source"] == "text"
    assert jobs.run(rows, prompt="{source}", media={"image": "text"}).report["media_items"] == 3
    assert jobs.run([{"name": "gone.pdf"}], prompt="{name}").report["columns"] == {"name": "text"}


def test_equal_stretches_and_the_cells_that_name_them_are_the_same_requests(jobs, tmp_path):
    file = tmp_path / "film.mov"
    file.write_bytes(movie(0, frames=10))
    job = {"prompt": "{video}What?"}
    cut = jobs.run([{"video": str(file)}], each="2s", **job)
    assert places(cut.rows, "start", "end") == [(0, 0, 0, 2), (0, 1, 2, 4), (0, 2, 4, 5)]
    assert len({trace.logits[0].sum().item() for trace in cut.traces.values()}) == 3
    inside = jobs.run([{"video": f"{file}#t=1"}], each="3s", **job)
    assert places(inside.rows, "start", "end") == [(0, 0, 1, 4), (0, 1, 4, 5)]
    for cell in [
        f"{file}#t=2,4",
        f"{file}#t=npt:0:02,00:00:04.0",
        {"path": str(file), "start": 2, "end": 4.0},
        {"bytes": file.read_bytes(), "start": "2", "end": "4"},
    ]:
        named = jobs.run([{"video": cell}], **job)
        assert named.column("request_hash") == [cut.rows[1]["request_hash"]]
    part = {"type": "video", "video": str(file), "video_start": 2, "video_end": 4}
    chat = json.dumps([{"role": "user", "content": [part, "What?"]}])
    said = jobs.run([{"messages": chat}], prompt=None)
    assert said.first_logits(0).allclose(named.first_logits(0), atol=1e-4)
    assert not said.first_logits(0).allclose(inside.first_logits(0), atol=1e-4)


def test_a_wrong_stretch_fails_its_row_alone(jobs, tmp_path):
    file = tmp_path / "a#t=1.mov"
    file.write_bytes(movie(0))
    endings = ["", "#t=0", "#t=2,1", "#t=1m30s", "#t=9"]
    result = jobs.run([{"video": f"{file}{end}"} for end in endings], prompt="{video}What?")
    assert result.rows[0]["request_hash"] == result.rows[1]["request_hash"]
    causes = [None, None, "is not after its start", "give seconds", "the file ends at 3.00 s"]
    for error, cause in zip(result.column("error"), causes, strict=True):
        assert cause in error if cause else error is None


def test_scenes_with_tasks_labels_and_the_page(jobs, tmp_path):
    frames = [picture(seed) for seed in (1, 2) for _ in range(10)]
    film = clip(frames, [number / 10 for number in range(20)])
    pq.write_table(pa.table({"video": [film], "truth": ["maybe"]}), tmp_path / "films.parquet")
    tasks = {"what": "{video}What?", "day": {"prompt": "{video}Day?", "label": "truth"}}
    job = {"tasks": tasks, "prompt": None, "each": "scene", "output": tmp_path / "out"}
    result = jobs.run(str(tmp_path / "films.parquet"), **job)
    assert places(result.rows, "start", "end") == [(0, 0, 0, 1), (0, 1, 1, 2)]
    assert result.report["media_encoded"] == 2
    assert [one["part_index"] for one in result.report["tasks"]["day"]["mistakes"]] == [0, 1]
    page = write_page(job["output"]).read_text()
    assert "row 0 (0:01.0 to 0:02.0)" in page
    thumbnails = {piece.partition('"')[0] for piece in page.split("data:image/jpeg")[1:]}
    assert len(thumbnails) == 2


def test_a_recording_without_speech_has_one_empty_row(jobs, checkpoint):
    rows = [{"audio": wav(np.zeros(32_000))}]
    result = jobs.run(rows, model=checkpoint("whisper"), prompt="{audio}", each="speech")
    assert places(result.rows, "start", "end", "response", "error") == [(0, 0, 0, 0, "", None)]


def test_a_codec_s_padding_makes_no_stretch(jobs, checkpoint):
    rows = [{"audio": wav(melody(0, seconds))} for seconds in (2.05, 2.2)]
    result = jobs.run(rows, model=checkpoint("whisper"), prompt="{audio}", each="1s")
    assert result.column("end") == [1, 2.05, 1, 2, 2.2]


def test_shards_fill_one_output_and_their_number_may_change(jobs, papers, tmp_path):
    expected = jobs.run(str(papers), **PAGES).rows
    for total in (2, 3):
        for number in range(total):
            result = jobs.run(
                str(papers), **PAGES, output=tmp_path / "out", shard=f"{number}/{total}"
            )
            assert total == 2 or not result.report["rows_answered"]
        assert result.rows == expected


def test_the_pages_of_a_cell_spread_over_the_workers(jobs, tmp_path):
    padded = numbered_pdf(70) + b"%" * long_contents.LEAST_BYTES
    pq.write_table(pa.table({"document": [padded]}), tmp_path / "long.parquet")
    job = PAGES | {"max_tokens": 1}
    inline = jobs.run(str(tmp_path / "long.parquet"), **job)
    shutil.rmtree(tmp_path / "store")
    spread = jobs.run(str(tmp_path / "long.parquet"), **job, scheduler=None, decode_workers=2)
    assert spread.rows == inline.rows and spread.report["media_unique"] == 70


def test_plan_and_verify_go_by_pages(jobs, papers):
    (papers / "b.pdf").unlink()
    job = load_job(jobs.settings(input=str(papers), **PAGES), {})
    plan = plan_job(job)
    assert (plan["rows_to_answer"], plan["media_to_encode"]) == (5, 5)
    verdict = verify_job(job, rows=1)
    assert verdict.passed and "3/3 answers" in verdict.lines[-1]


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"each": 10}, "a length with its unit"),
        ({"each": "0s"}, "at least 0.1s"),
        ({"each": {"by": "page", "pages": "3-1"}}, "a range goes upward"),
        ({"each": {"by": "scene", "dpi": 300}}, "`dpi` is only for `by: page`"),
        ({"each": {"dpi": 300}}, "`each` has no `by`"),
        ({"each": {"by": "page", "colum": "a"}}, "Did you mean 'column'"),
        ({"each": "10s"}, "needs a column of video or audio.*'a' as document"),
        ({"each": "page", "prompt": "{a}{b}"}, "could cut 'a' or 'b'"),
        ({"each": "page", "prompt": None, "tasks": {"page": "{a}"}}, "two columns named 'page'"),
    ],
)
def test_an_each_that_cannot_work_is_refused(jobs, keys, cause):
    with pytest.raises(mmbatch.JobError, match=cause):
        jobs.run([{"a": pdf("a"), "b": pdf("b")}], **{"prompt": "{a}"} | keys)


def test_a_missing_extra_is_named(jobs, monkeypatch):
    monkeypatch.setattr(each_check, "find_spec", lambda name: None)
    with pytest.raises(mmbatch.JobError, match=r"pip install \"\.\[scenes\]\""):
        jobs.run([{"video": movie(0)}], prompt="{video}", each="scene")
