"""Writes the workload `pages`: a PDF's pages as images, for granite-docling to read."""

import argparse
import io
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pypdfium2
import yaml

DOTS_PER_POINT = 2  # 144 dpi
JOB = {
    "input": "pages.parquet",
    "model": "ibm-granite/granite-docling-258M",
    "prompt": "{image}Convert this page to docling.",
    "max_tokens": 512,
    "processor": {"size": {"longest_edge": 2048}},  # the model's own, stated for the peers
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pdf", type=Path)
    parser.add_argument("folder", type=Path, help="of the workloads")
    args = parser.parse_args()
    cells = []
    for number, page in enumerate(pypdfium2.PdfDocument(args.pdf), 1):
        png = io.BytesIO()
        page.render(scale=DOTS_PER_POINT).to_pil().save(png, "PNG")
        cells.append({"bytes": png.getvalue(), "path": f"{number}.png"})
    args.folder.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table({"image": cells}), args.folder / "pages.parquet")
    (args.folder / "pages.yaml").write_text(yaml.safe_dump(JOB))


if __name__ == "__main__":
    main()
