"""A workload transcribed by faster-whisper: in int8, greedy, batched, with its voice detector.

It runs in faster-whisper's own environment, with no code of mmbatch.
"""

import argparse
import io
import json
import time
from pathlib import Path

import onnxruntime
import pyarrow as pa
import pyarrow.parquet as pq
import yaml
from faster_whisper import BatchedInferencePipeline, WhisperModel
from faster_whisper.vad import get_vad_model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", type=Path)
    parser.add_argument("output", type=Path, help="a folder")
    parser.add_argument("--model", help="a converted model's folder; else the job's, by its size")
    parser.add_argument("--threads", type=int, required=True)
    parser.add_argument("--batch", type=int, default=8, help="windows at once")
    args = parser.parse_args()
    job = yaml.safe_load(args.job.read_text())
    onnxruntime.disable_telemetry_events()
    name = args.model or job["model"].removeprefix("openai/whisper-")
    model = WhisperModel(name, device="cpu", compute_type="int8", cpu_threads=args.threads)
    pipeline = BatchedInferencePipeline(model)
    get_vad_model()  # it would be loaded on the clock
    started = time.perf_counter()
    responses = []
    for row in pq.read_table(args.job.parent / job["input"]).to_pylist():
        segments, _ = pipeline.transcribe(
            io.BytesIO(row["audio"]["bytes"]),
            language=job["audio"]["language"],
            beam_size=1,
            temperature=0,
            max_new_tokens=job["max_tokens"],
            vad_filter=True,
            batch_size=args.batch,
        )
        responses.append("".join(segment.text for segment in segments).strip())
    pq.write_table(pa.table({"response": responses}), args.output / "answers.parquet")
    (args.output / "steady.json").write_text(json.dumps(time.perf_counter() - started))


if __name__ == "__main__":
    main()
