import base64
import json
import struct
import sys
import zlib
from datetime import UTC, date, datetime

import deltalake
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mmbatch import JobError
from mmbatch.jobs.sources.open import open_rows

TABLE = pa.table(
    {
        "id": [1, 2, 3, 4],
        "the shop": ["a b/%20é", "a b/%20é", None, "z"],
        "day": [date(2024, 5, 1)] * 4,
        "items": [[{"size": 1}], None, [], [{"size": None}]],
    }
)


def read(source):
    rows = open_rows(str(source))
    batches = list(rows.batches(rows.schema.names))
    return pa.Table.from_batches(batches, rows.schema).sort_by("id").to_pylist()


def with_a_deleted_row(folder, **options):
    deltalake.write_deltalake(folder, TABLE, **options)
    deltalake.DeltaTable(folder).delete("id = 1")
    return folder


def write_log(folder, columns, *added, features=(), configuration=None):
    fields = [{"name": n, "type": t, "nullable": True, "metadata": {}} for n, t in columns.items()]
    protocol = {"minReaderVersion": 3, "minWriterVersion": 7}
    protocol |= {"readerFeatures": features, "writerFeatures": features}
    about = {"id": "a", "format": {"provider": "parquet", "options": {}}, "partitionColumns": []}
    about["schemaString"] = json.dumps({"type": "struct", "fields": fields})
    actions = [{"protocol": protocol}, {"metaData": about | {"configuration": configuration or {}}}]
    for file in added:
        known = {"size": 1, "partitionValues": {}, "modificationTime": 0, "dataChange": True}
        actions.append({"add": known | file})
    (folder / "_delta_log").mkdir()
    (folder / "_delta_log" / f"{0:020}.json").write_text("\n".join(map(json.dumps, actions)))


def deletion_vector(folder, rows):
    """A Roaring bitmap of one container, in a file of its own."""
    head = struct.pack("<IQIIIHHI", 1681511377, 1, 0, 12346, 1, 0, len(rows) - 1, 16)
    bitmap = head + struct.pack(f"<{len(rows)}H", *rows)
    framed = b"\1" + struct.pack(">I", len(bitmap)) + bitmap + struct.pack(">I", zlib.crc32(bitmap))
    (folder / "deletion_vector_00000000-0000-0000-0000-000000000000.bin").write_bytes(framed)
    name = base64.b85encode(bytes(16)).decode()
    sizes = {"offset": 1, "sizeInBytes": len(bitmap), "cardinality": len(rows)}
    return {"storageType": "u", "pathOrInlineDv": name, **sizes}


@pytest.mark.parametrize("partitions", [None, ["the shop", "day"]])
@pytest.mark.parametrize("configuration", [None, {"delta.columnMapping.mode": "name"}])
def test_a_delta_table_is_read_by_its_log(tmp_path, partitions, configuration):
    folder = tmp_path / "my table"
    with_a_deleted_row(folder, partition_by=partitions, configuration=configuration)
    deltalake.DeltaTable(folder).create_checkpoint()
    for source in (folder, folder / "**" / "*.parquet", tmp_path, tmp_path / "my*"):
        assert read(source) == TABLE[1:].to_pylist()


def test_a_run_answers_the_rows_that_are_left(jobs, tmp_path):
    folder = with_a_deleted_row(tmp_path / "table")
    settings = {"prompt": "Is it {id}?", "output": tmp_path / "out"}
    assert jobs.run(folder, **settings).column("id") == [2, 3, 4]
    deltalake.DeltaTable(folder).delete()
    assert jobs.run(folder, **settings).rows == []


def test_one_partition_is_read_by_the_log_and_one_file_as_it_is(tmp_path):
    folder = with_a_deleted_row(tmp_path / "table", partition_by=["day"])
    (tmp_path / "link").symlink_to(folder / "day=2024-05-01")
    assert read(folder / "day=2024-05-01") == read(tmp_path / "link") == TABLE[1:].to_pylist()
    assert sorted(len(read(file)) for file in (tmp_path / "link").iterdir()) == [3, 4]


def test_deletion_vectors_far_dates_and_an_added_column(tmp_path):
    folder = tmp_path / "my table"
    (folder / "a b").mkdir(parents=True)
    last = datetime(9999, 12, 31, tzinfo=UTC)
    table = pa.table({"id": range(900), "until": [last] * 900})
    pq.write_table(table, folder / "a b" / "c.parquet", use_deprecated_int96_timestamps=True)
    deleted = [0, 4, 5, 600]
    file = {"path": "a%20b/c.parquet", "deletionVector": deletion_vector(folder, deleted)}
    file["stats"] = json.dumps({"numRecords": 900})
    columns = {"id": "long", "until": "timestamp", "new": "string"}
    write_log(folder, columns, file, features=["deletionVectors"])
    left = [number for number in range(900) if number not in deleted]
    assert read(folder) == [{"id": number, "until": last, "new": None} for number in left]


@pytest.mark.parametrize(
    ("path", "features", "cause"),
    [
        ("file:///elsewhere/a.parquet", [], "outside its folder"),
        ("a.parquet", ["futureFeature"], "futureFeature"),
        ("gone.parquet", [], "gone.parquet can't be read"),
    ],
)
def test_delta_tables_that_cannot_be_read(tmp_path, path, features, cause):
    write_log(tmp_path, {"id": "long"}, {"path": path}, features=features)
    with pytest.raises(JobError, match=cause):
        read(tmp_path)


def test_delta_tables_among_other_files_are_refused(tmp_path):
    folder = with_a_deleted_row(tmp_path / "table")
    (folder / "export").mkdir()
    pq.write_table(TABLE, folder / "export" / "a.parquet")
    with pytest.raises(JobError, match="none of its files is part of that table"):
        read(folder / "export")
    pq.write_table(TABLE, tmp_path / "a.parquet")
    with pytest.raises(JobError, match="and other Parquet files"):
        read(tmp_path)


def test_without_the_extra(tmp_path, monkeypatch):
    with_a_deleted_row(tmp_path)
    monkeypatch.setitem(sys.modules, "deltalake", None)
    with pytest.raises(JobError, match=r"is a Delta table.*extra `delta`"):
        read(tmp_path)


def beside_data(folder, name):
    for path in (folder / "data" / "a.parquet", folder / name):
        path.parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(TABLE, path)


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("metadata/00001-a.metadata.json", "Iceberg"),
        (".hoodie/hoodie.properties", "Hudi"),
        ("snapshot/LATEST", "Paimon"),
        ("_versions/1.manifest", "Lance"),
        ("data/ducklake-1.parquet", "DuckLake"),
    ],
)
def test_other_tables_with_stale_files_are_refused(tmp_path, name, kind):
    beside_data(tmp_path / "t", name)
    for source in (tmp_path, tmp_path / "t", tmp_path / "t" / "data", tmp_path / "t/*/*.parquet"):
        with pytest.raises(JobError, match=f"{kind}.*Export its rows"):
            read(source)


def test_a_table_in_an_object_store_is_recognised(tmp_path):
    beside_data(tmp_path, "metadata/v1.metadata.json")
    for source in (tmp_path, tmp_path / "data"):
        with pytest.raises(JobError, match="Iceberg"):
            read(f"file://{source}")


@pytest.mark.parametrize(
    "name", ["metadata/about.json", "_temporary/0/a.parquet", "_spark_metadata/0"]
)
def test_folders_that_are_plain_tables(tmp_path, caplog, name):
    beside_data(tmp_path, name)
    assert read(tmp_path) == TABLE.to_pylist()
    assert ("Spark stream" in caplog.text) == ("spark" in name)
