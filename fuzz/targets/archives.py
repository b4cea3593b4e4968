"""Compression, archives and text encodings around a trace."""

import bz2
import gzip
import lzma
import zipfile
from pathlib import Path

from fuzz import folders
from fuzz.commands import read_and_analyse
from fuzz.mutation.containers import tar_of, zip_of
from fuzz.refusals import refusable
from steplens.ingest.sniff import sniff_head
from steplens.readers.streams import zstd
from tests import traces


def seeds(scratch: Path) -> list[bytes]:
    texts = [traces.text([traces.op("aten::mm", 1, 2)], rank, 2).encode() for rank in (0, 1)]
    job = {"job/rank0.json": texts[0], "job/rank1.json.gz": gzip.compress(texts[1], mtime=0)}
    methods = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA)
    return [
        *(compress(texts[0]) for compress in (bz2.compress, lzma.compress, zstd.compress)),
        *(zip_of(job, method) for method in methods),
        tar_of(job),
        gzip.compress(tar_of({"é" * 60: texts[0], "inner.zip": zip_of(job)}), mtime=0),
        gzip.compress(texts[0][:30], mtime=0) + gzip.compress(texts[0][30:], mtime=0),
        texts[0].decode().encode("utf-16"),
    ]


def run(data: bytes, scratch: Path) -> bool:
    # What is fetched of an object, to tell whether the rest is worth it.
    with refusable():
        sniff_head(folders.write(data[: 2 * len(data) // 3], scratch), is_whole=False)
    return read_and_analyse(data, scratch)
